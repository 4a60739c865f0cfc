// Which pairs of a tile are visible, from the block lists and the mask together.

struct BlockList {
  View<const i32, 3> counts;   // [batch, head, query block]; null if absent
  View<const i32, 4> indices;  // [batch, head, query block, entry]
};

// With no more query rows for a key head than this, reading K in place beats transposing it.
constexpr i64 kMaxDecodeRows = 8;

// The inputs that the forward and the backward kernel share.
struct Attention {
  View<const Stored::Raw, 4> query, key, value;
  BlockList partial, full;
  i64 q_block, kv_block;
  double scale;

  i64 batches() const { return query.size[0]; }
  i64 heads() const { return query.size[1]; }
  i64 kv_heads() const { return key.size[1]; }
  i64 group() const { return heads() / kv_heads(); }
  i64 queries() const { return query.size[2]; }
  i64 keys() const { return key.size[2]; }
  i64 depth() const { return query.size[3]; }
  i64 value_depth() const { return value.size[3]; }
  // Backward must sum each score in the order that forward did: if scores are large, their last
  // bit decides a weight. So this is one choice for the whole call.
  bool is_decoding() const { return group() * queries() <= kMaxDecodeRows; }
};

// The lists as one state for each block. Without lists, one partial block covers everything.
class BlockMap {
 public:
  i64 kv_block;

  BlockMap(const Runtime& runtime, const Attention& call)
      : kv_block(call.kv_block),
        q_block_(call.q_block),
        batches_(call.partial.counts.data ? call.partial.counts.size[0] : 1),
        heads_(call.partial.counts.data ? call.partial.counts.size[1] : 1),
        rows_(ceil_div(call.queries(), call.q_block)),
        columns_(ceil_div(call.keys(), call.kv_block)),
        arena_(runtime, [&](Arena& arena) { arena.take(states_, size()); }) {
    if (arena_.failed()) return;
    __builtin_memset(states_, call.partial.counts.data ? kHidden : kPartial, size());
    if (!mark(call.partial, kPartial) || !mark(call.full, kFull)) fail(runtime, kBadBlockList);
  }

  const u8* states(i64 batch, i64 head, i64 query) const {
    const i64 list = (batches_ > 1 ? batch : 0) * heads_ + (heads_ > 1 ? head : 0);
    return states_ + (list * rows_ + query / q_block_) * columns_;
  }

 private:
  i64 size() const { return batches_ * heads_ * rows_ * columns_; }

  bool mark(const BlockList& list, BlockState state) {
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

  i64 q_block_, batches_, heads_, rows_, columns_;
  u8* states_;
  Arena arena_;
};

struct QueryRow {
  i64 head, index;
  const u8* states;  // its row of the BlockMap
};

// Vectors of a tile, from `first` up to `last`. Both are multiples of a panel's.
struct Span {
  int first, last;
  bool empty() const { return first >= last; }
  int first_key() const { return first * kLanes; }
  int keys() const { return (last - first) * kLanes; }
};

class Visibility {
 public:
  MaskedKeys keys;
  // Set by `narrow`: `lanes` is filled only if some pair is hidden.
  bool all_visible;
  Bool lanes[kGroupRows][kTileVectors];

  Visibility(const Runtime& runtime, const Captures& captures, const BlockMap& map)
      : keys(runtime, captures), kv_block_(map.kv_block) {}

  void move_to(i64 batch, i64 first_key, i64 end) {
    keys.move_to(batch, first_key, end);
    first_block_ = first_key / kv_block_;
    last_block_ = (first_key + keys.count - 1) / kv_block_;
  }

  // Whether any of these rows, which are sorted, may see a key. Precedes `narrow` for them.
  NOINLINE bool may_see(const QueryRow* rows, int count) {
    partial_means_ = kPartial;
    const int present = states_present(rows, count);
    if (present & 1 << kPartial) {
      const QueryRow &top = rows[0], &bottom = rows[count - 1];
      partial_means_ = keys.verdict({top.head, bottom.head}, {top.index, bottom.index});
    }
    expanded_ = nullptr;
    return present & 1 << kFull || (present & 1 << kPartial && partial_means_ != kHidden);
  }

  // The span outside which one group of rows sees nothing.
  NOINLINE Span narrow(const QueryRow* rows, int count) {
    const int present = states_present(rows, count);
    all_visible = present == 1 << kFull && keys.count == kTileKeys;
    if (all_visible) return {0, kTileVectors};
    if (present == 1 << kHidden) return {0, 0};

    for (int r = 0; r < count; ++r) {
      if (rows[r].states != expanded_) expand(rows[r].states);
      for (int v = 0; v < kTileVectors; ++v) lanes[r][v] = granted_[v];
      if (present & 1 << kPartial) keys.evaluate(rows[r].head, rows[r].index, asked_, lanes[r]);
    }
    const auto seen = [&](int panel_start) {
      Bool union_of_rows{};
      for (int r = 0; r < count; ++r) {
        for (int v = 0; v < kPanelVectors; ++v) union_of_rows |= lanes[r][panel_start + v];
      }
      return any(union_of_rows);
    };
    Span span{0, kTileVectors};
    while (!span.empty() && !seen(span.first)) span.first += kPanelVectors;
    while (!span.empty() && !seen(span.last - kPanelVectors)) span.last -= kPanelVectors;
    return span;
  }

 private:
  int resolved(u8 state) const { return state == kPartial ? partial_means_ : state; }

  // One bit for each state that the rows have in this tile.
  NOINLINE int states_present(const QueryRow* rows, int count) const {
    int present = 0;
    for (int r = 0; r < count; ++r) {
      if (r > 0 && rows[r].states == rows[r - 1].states) continue;
      for (i64 block = first_block_; block <= last_block_; ++block) {
        present |= 1 << resolved(rows[r].states[block]);
      }
    }
    return present;
  }

  // Spreads one row of block states over the lanes.
  NOINLINE void expand(const u8* states) {
    expanded_ = states;
    for (int v = 0; v < kTileVectors; ++v) granted_[v] = asked_[v] = Bool{};
    for (i64 block = first_block_; block <= last_block_; ++block) {
      const int state = resolved(states[block]);
      if (state == kHidden) continue;
      Bool* target = state == kFull ? granted_ : asked_;
      const i64 start = greater<i64>(block * kv_block_ - keys.first, 0);
      const i64 end = lesser<i64>((block + 1) * kv_block_ - keys.first, keys.count);
      for (int v = start / kLanes; v * kLanes < end; ++v) target[v] |= before(end, v) & ~before(start, v);
    }
  }

  i64 kv_block_, first_block_, last_block_;
  BlockState partial_means_;
  const u8* expanded_;
  Bool granted_[kTileVectors], asked_[kTileVectors];
};
