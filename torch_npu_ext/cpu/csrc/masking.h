// Evaluates the generated `Mask` over a tile of keys, and reports the faults of mods.

enum BlockState : u8 { kHidden = 0, kPartial = 1, kFull = 2 };

// The keys of a tile from `first` up to `end`. Scores are computed for the whole vectors around them.
struct Span {
  int first, end;

  bool empty() const { return first >= end; }
  int keys() const { return end - first; }
  int first_vector() const { return u32(first) / kLanes; }
  int end_vector() const { return u32(end + kLanes - 1) / kLanes; }
  int first_column() const { return first & -kLanes; }
  int end_column() const { return (end + kLanes - 1) & -kLanes; }
};

// A set of a tile's keys, in one vector: bit v of a lane stands for that lane of the tile's vector v.
using KeySet = Bool;
static_assert(kTileVectors <= 8 * sizeof(Element<KeySet>));

INLINE Bool lanes_in(KeySet keys, int vector) { return op_ne(keys & Element<KeySet>(u64{1} << vector), KeySet{}); }

INLINE KeySet keys_before(int end) {
  constexpr int kLanesLog2 = __builtin_ctz(kLanes);
  const KeySet vectors = (end + kLanes - 1 - lane_numbers<KeySet>()) >> kLanesLog2, half = vectors >> 1;
  return ~(~KeySet{} << half << (vectors - half));  // One shift by all of a lane's bits is undefined.
}
INLINE KeySet keys_in(Span span) { return keys_before(span.end) & ~keys_before(span.first); }

// The keys for which `lanes(v)` is true, in the vectors around the span.
template <class Lanes> INLINE KeySet keys_where(Span span, Lanes lanes) {
  KeySet keys{};
  for (i64 v = span.end_vector() - 1, first = span.first_vector(); v >= first; --v) keys += keys - lanes(v);
  return keys << span.first_vector();
}

INLINE Span vectors_around(KeySet keys) {
  const u64 vectors = u64(or_of_lanes(keys)) & ~u64{} >> (64 - kTileVectors);
  return vectors ? Span{__builtin_ctzll(vectors) * kLanes, (64 - __builtin_clzll(vectors)) * kLanes} : Span{};
}

INLINE Span span_around(KeySet keys) {
  const Span wide = vectors_around(keys);
  if (wide.empty()) return wide;
  const u32 first = bits_of(lanes_in(keys, wide.first_vector())), last = bits_of(lanes_in(keys, wide.end_vector() - 1));
  return {wide.first + __builtin_ctz(first), wide.end - kLanes + 32 - __builtin_clz(last)};
}

// Where a mod faulted in one row of a tile. Faults are rare, so noting them takes no branch.
template <bool Possible> class Faults {
 public:
  INLINE Faults(Bool* by_vector) : by_vector_(by_vector) {}

  INLINE void note(Bool faults, int vector) {
    if constexpr (Possible) anywhere_ |= by_vector_[vector] = faults;
  }

  // Reports the first that is in `counted`. The vectors around those keys were noted.
  INLINE void report(const Runtime& runtime, Failure failure, i64 b, i64 h, i64 q, i64 first_key, KeySet counted) {
    if (!Possible || __builtin_expect(!any(anywhere_), 1)) return;
    const Span found = span_around(counted & keys_where(vectors_around(counted), [&](int v) { return by_vector_[v]; }));
    if (!found.empty()) fail(runtime, failure, b, h, q, first_key + found.first);
  }

 private:
  Bool* by_vector_;
  Bool anywhere_{};
};

// Up to kTileKeys keys of one batch entry, and what the mask says of them.
class MaskedKeys {
 public:
  i64 batch, first;
  int count;

  MaskedKeys(const Runtime& runtime, const Captures& captures) : runtime_(runtime), captures_(captures) {}

  void move_to(i64 new_batch, i64 new_first, i64 end) {
    batch = new_batch, first = new_first, count = lesser<i64>(end - first, kTileKeys);
    prepared_ = false;
  }

  // What the mask alone makes of these keys for some queries. kPartial means undecided.
  BlockState verdict(Bounds heads, Bounds queries) const {
    const Bounds visible = Mask::bounds(captures_, {exactly(batch), heads, queries, {first, first + count - 1}});
    return visible.low ? kFull : visible.high ? kPartial : kHidden;
  }

  // Those of `asked` that the mask lets a query see. `span` lies around them.
  INLINE KeySet evaluate(i64 head, i64 query, KeySet asked, Span span) {
    if (!prepared_) columns_.prepare(captures_, batch, first), prepared_ = true;
    const Mask::Row row{captures_, columns_, batch, head, query};
    Faults<Mask::kCanFault> faults(faults_);
    const KeySet allowed = keys_where(span, [&](i64 v) __attribute__((always_inline)) {
      Bool fault{};
      const Bool lanes = row.value(v, RealV{}, fault);
      faults.note(fault, v);
      return lanes;
    });
    faults.report(runtime_, kMaskFault, batch, head, query, first, asked);
    return allowed & asked;
  }

 private:
  const Runtime& runtime_;
  const Captures& captures_;
  Mask::Columns columns_;
  bool prepared_;
  Bool faults_[kTileVectors];
};
