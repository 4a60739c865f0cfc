// How the forward kernel cuts a call into tasks.
//
// The query rows that share a key head are numbered head by head. A task takes a strip of them,
// and all their tiles of keys or, if the strips are too few for the threads, a share of the tiles.

// A strip is a whole number of bundles, for each of which the mask is asked for a verdict.
constexpr int kBundleRows = 48;
// A strip packs each tile of keys once. At this height that is cheap beside using the tile.
constexpr i64 kMaxStripBundles = 16;
constexpr i64 kMultiplyAddsWorthAThread = 1 << 17;

struct Strip {
  i64 batch, kv_head, first_row;
  int rows;
};

class Partition {
 public:
  i64 threads, splits;

  NOINLINE Partition(const Attention& call, i64 available_threads)
      : kv_heads_(call.kv_heads()),
        head_rows_(call.group() * call.queries()),
        head_bundles_(ceil_div(head_rows_, kBundleRows)),
        bundles_(call.batches() * kv_heads_ * head_bundles_) {
    const double work = 1.0 * call.batches() * call.heads() * greater(call.queries(), kMaxDecodeRows / 2) *
                        call.keys() * (call.depth() + call.value_depth());
    threads = greater<i64>(1, lesser<double>(available_threads, work / kMultiplyAddsWorthAThread));
    const i64 wanted = threads == 1 ? 1 : 4 * threads;  // several each, as their costs differ
    splits = greater<i64>(1, lesser(ceil_div(wanted, bundles_), call.keys() / (2 * kTileKeys)));
    threads = lesser(threads, pieces());
  }

  // A piece is one share of one bundle. A task is a run of pieces, and is named by the first.
  i64 pieces() const { return bundles_ * splits; }
  i64 most_rows() const { return lesser(head_rows_, (splits > 1 ? 1 : kMaxStripBundles) * kBundleRows); }

  // Later queries come first: under a causal mask they cost the most.
  Strip strip(i64 task) const {
    const i64 head = task / splits / head_bundles_, end = head_bundles_ - task / splits % head_bundles_;
    const i64 first_row = (end - length(task)) * kBundleRows;
    return {head / kv_heads_, head % kv_heads_, first_row, int(lesser(end * kBundleRows, head_rows_) - first_row)};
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
  // Strips shrink toward the end of the call, so that the threads finish together. The cuts depend
  // on the position alone, never on timing.
  NOINLINE i64 length(i64 task) const {
    if (splits > 1) return 1;
    const i64 left_in_head = head_bundles_ - task % head_bundles_;
    const i64 fair = threads == 1 ? bundles_ : ceil_div(bundles_ - task, 2 * threads);
    return ceil_div(left_in_head, ceil_div(left_in_head, lesser(fair, kMaxStripBundles)));
  }

  i64 kv_heads_, head_rows_, head_bundles_, bundles_, next_ = 0;
};
