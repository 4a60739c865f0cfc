// Which pairs of a tile are visible, from the block lists and the mask together.

struct BlockList {
  View<const i32, 3> counts;   // [batch, head, query block]; null if absent
  View<const i32, 4> indices;  // [batch, head, query block, entry]
};

// With no more query rows for a key head than this, reading K in place beats transposing it.
constexpr i64 kMaxDecodeRows = 8;

// The rows of one batch entry. In a ragged call all entries view the same tokens, each its own part.
struct Sequence {
  i64 first_query, queries, first_key, keys;
};

// The inputs that the forward and the backward kernel share.
struct Attention {
  View<const Stored::Raw, 4> query;
  View<const Keys::Raw, 4> key;  // this and the next are [page, head, row, depth] if paged
  View<const Values::Raw, 4> value;
  BlockList partial, full;
  i64 q_block, kv_block;
  double scale;
  Dropout dropout;  // only read if kDrops
  // Only a ragged call has these, and Python has checked their values.
  View<const Sequence, 1> sequences;
  View<const i64, 1> by_cost;  // the batch entries, the dearest first
  View<const i32, 2> pages;    // null unless the keys are paged

  INLINE Sequence sequence(i64 batch) const {
    if constexpr (kRagged) return sequences.data[batch];
    return {0, queries(), 0, keys()};
  }

  i64 batches() const { return query.size[0]; }
  i64 heads() const { return query.size[1]; }
  i64 kv_heads() const { return key.size[1]; }
  i64 group() const { return heads() / kv_heads(); }
  i64 queries() const { return query.size[2]; }
  i64 keys() const { return key.size[2]; }
  i64 depth() const { return query.size[3]; }
  i64 value_depth() const { return value.size[3]; }
  // Backward must sum each score in the order that forward did: if scores are large, their last
  // bit decides a weight. So this is one choice for the whole batch entry.
  bool is_decoding(const Sequence& entry) const { return group() * entry.queries <= kMaxDecodeRows; }
};

struct QueryRow {
  i64 head, index;
  const u8* states;  // its row of the BlockMap
  i64 run;           // rows from here to the end of its block
};

// The lists as one state for each block. Without lists, one partial block covers everything.
class BlockMap {
 public:
  BlockMap(const Runtime& runtime, const Attention& call)
      : call_(call),
        batches_(call.partial.counts.data ? call.partial.counts.size[0] : 1),
        heads_(call.partial.counts.data ? call.partial.counts.size[1] : 1),
        rows_(ceil_div(call.queries(), call.q_block)),
        columns_(ceil_div(call.keys(), call.kv_block)),
        arena_(runtime, [&](Arena& arena) { arena.take(states_, size()); }) {
    if (arena_.failed()) return;
    __builtin_memset(states_, call.partial.counts.data ? kHidden : kPartial, size());
    if (!mark(call.partial, kPartial) || !mark(call.full, kFull)) fail(runtime, kBadBlockList);
  }

  const Attention& call() const { return call_; }

  NOINLINE QueryRow row(i64 batch, i64 head, i64 query) const {
    const i64 list = (batches_ > 1 ? batch : 0) * heads_ + (heads_ > 1 ? head : 0), block = query / call_.q_block;
    const i64 end = lesser((block + 1) * call_.q_block, call_.sequence(batch).queries);
    return {head, query, states_ + (list * rows_ + block) * columns_, end - query};
  }

  // `first` counts the rows of a batch entry head by head.
  NOINLINE void list_rows(i64 batch, i64 first, int count, QueryRow* rows) const {
    const i64 queries = call_.sequence(batch).queries;
    for (int r = 0; r < count;) {
      const auto [head, index, states, run] = row(batch, (first + r) / queries, (first + r) % queries);
      for (i64 step = 0, end = lesser<i64>(run, count - r); step < end; ++step) rows[r++] = {head, index + step, states, run - step};
    }
  }

 private:
  i64 size() const { return batches_ * heads_ * rows_ * columns_; }

  NOINLINE bool mark(const BlockList& list, BlockState state) {
    if (!list.counts.data) return true;
    for (i64 row = 0; row < batches_ * heads_ * rows_; ++row) {
      const i64 b = row / rows_ / heads_, h = row / rows_ % heads_, q = row % rows_;
      const i64 count = *list.counts.at(b, h, q);
      if (count < 0 || count > list.indices.size[3]) return false;
      for (i64 entry = 0; entry < count; ++entry) {
        const i64 column = list.indices.at(b, h, q)[entry * list.indices.stride[3]];
        if (column < 0 || column >= columns_) return false;
        states_[row * columns_ + column] = state;
      }
    }
    return true;
  }

  const Attention& call_;
  i64 batches_, heads_, rows_, columns_;
  u8* states_;
  Arena arena_;
};

class Visibility {
 public:
  MaskedKeys keys;
  // Set by `narrow`: the span in which the computed vectors hold hidden pairs, and what each row
  // sees. The last is left out if there are none and the score mod cannot fault.
  KeySet seen[kGroupRows];
  Span fringe;

  Visibility(const Runtime& runtime, const Captures& captures, const BlockMap& map)
      : keys(runtime, captures), kv_block_(map.call().kv_block) {}

  void move_to(i64 batch, const Sequence& sequence, i64 first_key) {
    keys.move_to(batch, first_key, sequence.keys);
    queries_ = sequence.queries;
    first_block_ = first_key / kv_block_;
    last_block_ = (first_key + keys.count - 1) / kv_block_;
  }

  // Whether any of these consecutive rows may see a key. Precedes `narrow` for them.
  NOINLINE bool may_see(const QueryRow* rows, int count) {
    partial_means_ = kPartial;
    present_ = states_present(rows, count);
    if (present_ & 1 << kPartial) {
      const QueryRow &top = rows[0], &bottom = rows[count - 1];
      const Bounds queries = top.head == bottom.head ? Bounds{top.index, bottom.index} : Bounds{0, queries_ - 1};
      partial_means_ = keys.verdict({top.head, bottom.head}, queries);
      present_ = (present_ & ~(1 << kPartial)) | 1 << partial_means_;
    }
    expanded_ = nullptr;
    return present_ != 1 << kHidden;
  }

  // The span outside which one group of rows sees nothing.
  INLINE Span narrow(const QueryRow* rows, int count) {
    const int present = present_ == 1 << kFull ? present_ : states_present(rows, count);
    if (present == 1 << kHidden) return {0, 0};
    if (present != 1 << kFull || keys.count != kTileKeys) return ask_mask(rows, count);
    if constexpr (Score::kCanFault) for (KeySet& row : seen) row = ~KeySet{};
    fringe = {0, 0};
    return {0, kTileKeys};
  }

 private:
  int resolved(u8 state) const { return state == kPartial ? partial_means_ : state; }

  // One bit for each state that the rows have in this tile.
  NOINLINE int states_present(const QueryRow* rows, int count) const {
    int present = 0;
    for (i64 r = 0; r < count; r += rows[r].run) {
      for (i64 block = first_block_; block <= last_block_; ++block) {
        present |= 1 << resolved(rows[r].states[block]);
      }
    }
    return present;
  }

  NOINLINE Span ask_mask(const QueryRow* rows, int count) {
    KeySet by_any{}, by_all = ~KeySet{};
    for (int r = 0; r < count; ++r) {
      if (rows[r].states != expanded_) expand(rows[r].states);
      const KeySet own = asked_span_.empty() ? granted_ : granted_ | keys.evaluate(rows[r].head, rows[r].index, asked_, asked_span_);
      seen[r] = own, by_any |= own, by_all &= own;
    }
    const Span span = span_around(by_any), hidden = vectors_around(~by_all);
    fringe = {greater(hidden.first, span.first_column()), lesser(hidden.end, span.end_column())};
    return span;
  }

  // Spreads one row of block states over the keys.
  NOINLINE void expand(const u8* states) {
    expanded_ = states, granted_ = asked_ = KeySet{};
    for (i64 block = first_block_; block <= last_block_; ++block) {
      const int state = resolved(states[block]);
      const int start = greater<i64>(block * kv_block_ - keys.first, 0);
      const int end = lesser<i64>((block + 1) * kv_block_ - keys.first, keys.count);
      if (state != kHidden) (state == kFull ? granted_ : asked_) |= keys_in({start, end});
    }
    asked_span_ = vectors_around(asked_);
  }

  i64 kv_block_, queries_, first_block_, last_block_;
  int present_;
  BlockState partial_means_;
  const u8* expanded_;
  KeySet granted_, asked_;
  Span asked_span_;
};
