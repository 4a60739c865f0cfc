// Evaluates the generated `Mask` over a tile of keys, and reports the faults of mods.

enum BlockState : u8 { kHidden = 0, kPartial = 1, kFull = 2 };

INLINE Bool before(i64 count, int vector) {
  return op_lt(lane_numbers<Bool>(), splat<Bool>(count - vector * kLanes));
}

// Where a mod faulted in one row of a tile. Faults are rare, so noting them takes no branch.
template <bool Possible> class Faults {
 public:
  INLINE Faults(Bool* by_vector) : by_vector_(by_vector) {}

  INLINE void note(Bool faults, int vector) {
    if constexpr (Possible) anywhere_ |= by_vector_[vector] = faults;
  }

  // Reports the first. The vectors from `first_vector` on were noted.
  INLINE void report(const Runtime& runtime, Failure failure, i64 b, i64 h, i64 q, i64 first_key, int first_vector) {
    if (!Possible || __builtin_expect(!any(anywhere_), 1)) return;
    int key = first_vector * kLanes;
    while (!by_vector_[key / kLanes][key % kLanes]) ++key;
    fail(runtime, failure, b, h, q, first_key + key);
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

  // Calls take(v, asked[v] & mask(batch, head, query, key)) for each vector of keys.
  template <class Take> INLINE void evaluate(i64 head, i64 query, const Bool* asked, Take take) {
    if (!prepared_) columns_.prepare(captures_, batch, first), prepared_ = true;
    const Mask::Row row{captures_, columns_, batch, head, query};
    Faults<Mask::kCanFault> faults(faults_);
    for (int v = 0; v < kTileVectors; ++v) {
      Bool fault{};
      take(v, asked[v] & row.value(v, RealV{}, fault));
      faults.note(fault & asked[v], v);
    }
    faults.report(runtime_, kMaskFault, batch, head, query, first, 0);
  }

  // visible |= asked & mask(batch, head, query, key)
  INLINE void evaluate(i64 head, i64 query, const Bool* asked, Bool* visible) {
    evaluate(head, query, asked, [&](int v, Bool allowed) { visible[v] |= allowed; });
  }

 private:
  const Runtime& runtime_;
  const Captures& captures_;
  Mask::Columns columns_;
  bool prepared_;
  Bool faults_[kTileVectors];
};
