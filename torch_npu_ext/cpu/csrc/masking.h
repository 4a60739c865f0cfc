// Evaluates the generated `Mask` over a tile of keys, and reports the faults of mods.

enum BlockState : u8 { kHidden = 0, kPartial = 1, kFull = 2 };

INLINE Bool before(i64 count, int vector) {
  return op_lt(lane_numbers<Bool>(), splat<Bool>(count - vector * kLanes));
}

NOINLINE void report_first(const Runtime& runtime, Failure failure, i64 b, i64 h, i64 q, Bool key_plus_one) {
  i64 first = max_of_lanes(key_plus_one);
  for (int lane = 0; lane < kLanes; ++lane) {
    if (key_plus_one[lane]) first = lesser<i64>(first, key_plus_one[lane]);
  }
  fail(runtime, failure, b, h, q, first - 1);
}

// Remembers the first key of a row at which a mod faulted.
template <bool Possible> struct Faults {
  Bool key_plus_one{};

  INLINE void note(Bool faults, i64 first_key, int vector) {
    if constexpr (Possible) {
      if (__builtin_expect(any(faults), 0)) {
        const Bool keys = lane_numbers<Bool>() + splat<Bool>(first_key + vector * kLanes + 1);
        key_plus_one |= keys & faults & op_eq(key_plus_one, Bool{});
      }
    }
  }
  INLINE void report(const Runtime& runtime, Failure failure, i64 b, i64 h, i64 q) const {
    if (Possible && any(to_bool(key_plus_one))) report_first(runtime, failure, b, h, q, key_plus_one);
  }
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

  // visible |= asked & mask(batch, head, query, key)
  NOINLINE void evaluate(i64 head, i64 query, const Bool* __restrict asked, Bool* __restrict visible) {
    if (!prepared_) columns_.prepare(captures_, batch, first), prepared_ = true;
    const Mask::Row row{captures_, columns_, batch, head, query};
    Faults<Mask::kCanFault> faults;
    for (int v = 0; v < kTileVectors; ++v) {
      Bool fault{};
      visible[v] |= asked[v] & row.value(v, RealV{}, fault);
      faults.note(fault & asked[v], first, v);
    }
    faults.report(runtime_, kMaskFault, batch, head, query);
  }

 private:
  const Runtime& runtime_;
  const Captures& captures_;
  Mask::Columns columns_;
  bool prepared_;
};
