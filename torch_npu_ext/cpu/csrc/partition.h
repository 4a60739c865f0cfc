// How the forward kernel cuts a call into tasks.
//
// The query rows that share a key head are numbered head by head. A task takes a band of them,
// and all their tiles of keys or, if the bands are too few for the threads, a share of the tiles.

// A band is a whole number of strips, for each of which the mask is asked for a verdict.
constexpr int kStripRows = 48;
// A band packs each tile of keys once. At this height that is cheap beside using the tile.
constexpr i64 kMaxBandStrips = 16;
constexpr i64 kMultiplyAddsWorthAThread = 1 << 17;

struct Band {
  i64 batch, kv_head, first_row;
  int rows;
};

class Partition {
 public:
  i64 threads, splits;

  NOINLINE Partition(const Attention& call, i64 available_threads)
      : kv_heads_(call.kv_heads()),
        head_rows_(call.group() * call.queries()),
        head_strips_(ceil_div(head_rows_, kStripRows)),
        strips_(call.batches() * kv_heads_ * head_strips_) {
    const double work = 1.0 * call.batches() * call.heads() * greater(call.queries(), kMaxDecodeRows / 2) *
                        call.keys() * (call.depth() + call.value_depth());
    threads = greater<i64>(1, lesser<double>(available_threads, work / kMultiplyAddsWorthAThread));
    const i64 wanted = threads == 1 ? 1 : 4 * threads;  // several each, as their costs differ
    splits = greater<i64>(1, lesser(ceil_div(wanted, strips_), call.keys() / (2 * kTileKeys)));
    threads = lesser(threads, pieces());
  }

  // A piece is one share of one strip. A task is a run of pieces, and is named by the first.
  i64 pieces() const { return strips_ * splits; }
  i64 most_rows() const { return lesser(head_rows_, (splits > 1 ? 1 : kMaxBandStrips) * kStripRows); }

  // Later queries come first: under a causal mask they cost the most.
  Band band(i64 task) const {
    const i64 head = task / splits / head_strips_, end = head_strips_ - task / splits % head_strips_;
    const i64 first_row = (end - length(task)) * kStripRows;
    return {head / kv_heads_, head % kv_heads_, first_row, int(lesser(end * kStripRows, head_rows_) - first_row)};
  }

  // Hands the next task to whichever thread asks.
  bool take(i64& task) {
    task = __atomic_load_n(&next_, __ATOMIC_RELAXED);
    while (task < pieces()) {
      const i64 after = task + length(task);
      if (__atomic_compare_exchange_n(&next_, &task, after, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) return true;
    }
    return false;
  }

 private:
  // Bands shrink toward the end of the call, so that the threads finish together. The cuts depend
  // on the position alone, never on timing.
  NOINLINE i64 length(i64 task) const {
    if (splits > 1) return 1;
    const i64 left_in_head = head_strips_ - task % head_strips_;
    const i64 fair = threads == 1 ? strips_ : ceil_div(strips_ - task, 2 * threads);
    return ceil_div(left_in_head, ceil_div(left_in_head, lesser(fair, kMaxBandStrips)));
  }

  i64 kv_heads_, head_rows_, head_strips_, strips_, next_ = 0;
};
