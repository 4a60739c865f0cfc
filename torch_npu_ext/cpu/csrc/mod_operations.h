// The closed set of operations on vectors, with torch's semantics. Generated mods call these.

// The generated prelude defines MOD_INLINE. It keeps the parts of a large mod out of line, since
// the compiler's time grows much faster than the function that it works on.

// Mods see this many keys at a time.
constexpr int kTileKeys = 128;
constexpr int kTileVectors = kTileKeys / kLanes;

template <class V, class Function> INLINE V by_lane(V a, V b, Function function) {
  Element<V> left[kLanes], right[kLanes];
  store(left, a);
  store(right, b);
  NO_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    left[lane] = function(left[lane], right[lane]);
  }
  return load(left);
}

#define LIBM(name, ...)                                                                   \
  INLINE float libm_##name(float a, float b) { return __builtin_##name##f(__VA_ARGS__); } \
  INLINE double libm_##name(double a, double b) { return __builtin_##name(__VA_ARGS__); } \
  template <class V> NOINLINE V lanes_##name(V a, V b) {                                  \
    return by_lane(a, b, [](auto x, auto y) { return libm_##name(x, y); });               \
  }
#define UNARY_FROM_LIBM(op, name) \
  LIBM(name, a)                   \
  template <class V> INLINE V op_##op(V a) { return lanes_##name(a, a); }
#define FROM_LIBM(name) UNARY_FROM_LIBM(name, name)

FROM_LIBM(exp) FROM_LIBM(exp2) FROM_LIBM(expm1) FROM_LIBM(sqrt) FROM_LIBM(erf) FROM_LIBM(erfc)
FROM_LIBM(log) FROM_LIBM(log2) FROM_LIBM(log10) FROM_LIBM(log1p)
FROM_LIBM(sin) FROM_LIBM(cos) FROM_LIBM(tan) FROM_LIBM(asin) FROM_LIBM(acos) FROM_LIBM(atan)
FROM_LIBM(sinh) FROM_LIBM(cosh) FROM_LIBM(tanh) FROM_LIBM(asinh) FROM_LIBM(acosh) FROM_LIBM(atanh)
FROM_LIBM(floor) FROM_LIBM(ceil) FROM_LIBM(trunc) UNARY_FROM_LIBM(round, nearbyint)
LIBM(pow, a, b) LIBM(atan2, a, b) LIBM(fmod, a, b)

MOD_INLINE F32 op_exp(F32 a) { return vector_exp(a); }
MOD_INLINE F32 op_exp2(F32 a) { return vector_exp2(a); }
MOD_INLINE F32 op_tanh(F32 a) { return vector_tanh(a); }
template <class V> INLINE V op_sigmoid(V a) { return 1 / (1 + op_exp(-a)); }
template <class V> INLINE V op_atan2(V a, V b) { return lanes_atan2(a, b); }

template <class V> INLINE V op_detach(V a) { return a; }
INLINE F32 op_round_bfloat16(F32 a) { return BFloat16::decode(BFloat16::encode(a)); }
INLINE F32 op_round_float16(F32 a) { return Float16::decode(Float16::encode(a)); }

template <class V> INLINE V op_neg(V a) { return -a; }
template <class V> INLINE V op_add(V a, V b) { return a + b; }
template <class V> INLINE V op_sub(V a, V b) { return a - b; }
template <class V> INLINE V op_div(V a, V b) { return a / b; }

// A product is rounded before it is used, as in torch. Fused into an addition, it could put a
// comparison on the other side, and so hide another key than the block mask did.
template <class V> INLINE V op_mul(V a, V b) {
  V product = a * b;
  if constexpr (kIsFloat<V>) {
#if defined(__x86_64__)
    if constexpr (sizeof(V) >= 16 && sizeof(V) <= __BIGGEST_ALIGNMENT__) asm("" : "+x"(product));
    else
#elif defined(__aarch64__)
    if constexpr (sizeof(V) == 16) asm("" : "+w"(product));
    else
#endif
      asm("" : "+m"(product));
  }
  return product;
}

template <class V> INLINE V op_not(V a) { return ~a; }
template <class V> INLINE V op_and(V a, V b) { return a & b; }
template <class V> INLINE V op_or(V a, V b) { return a | b; }
template <class V> INLINE V op_xor(V a, V b) { return a ^ b; }

template <class V> INLINE Bool op_lt(V a, V b) { return convert<Bool>(a < b); }
template <class V> INLINE Bool op_le(V a, V b) { return convert<Bool>(a <= b); }
template <class V> INLINE Bool op_eq(V a, V b) { return convert<Bool>(a == b); }
template <class V> INLINE Bool op_ne(V a, V b) { return convert<Bool>(a != b); }
template <class V> INLINE V op_where(Bool condition, V a, V b) { return select(condition, a, b); }

template <class V> INLINE V op_minimum(V a, V b) { return select(op_lt(a, b) | op_ne(a, a), a, b); }
template <class V> INLINE V op_maximum(V a, V b) { return select(op_lt(b, a) | op_ne(a, a), a, b); }

template <class V> INLINE V op_abs(V a) {
  if constexpr (kIsFloat<V>) return (V)((Bits<V>)a & ~(Bits<V>)(-V{}));
  else return a < 0 ? -a : a;
}

template <class V> INLINE V op_pow(V a, V b) {
  if constexpr (kIsFloat<V>) {
    return lanes_pow(a, b);
  } else {
    return by_lane(a, b, [](i64 base, i64 exponent) -> i64 {
      if (exponent < 0 && base != 1 && base != -1) return 0;
      i64 power = 1;
      for (u64 bits = exponent; bits; bits >>= 1, base *= base) power *= bits & 1 ? base : 1;
      return power;
    });
  }
}

// A count that is negative or too large shifts everything out.
template <class V> INLINE V op_shift_left(V a, V b) {
  constexpr Element<V> top = sizeof(Element<V>) * 8 - 1;
  return (b & ~top) == 0 ? a << (b & top) : V{};
}
template <class V> INLINE V op_shift_right(V a, V b) {
  constexpr Element<V> top = sizeof(Element<V>) * 8 - 1;
  return a >> ((b & ~top) == 0 ? b : splat<V>(top));
}

// Integer divisors are never 0 here: see mods/lowering.py.
template <class V> MOD_INLINE V op_trunc_div(V a, V b) {
  if constexpr (kIsFloat<V>) {
    return op_trunc(a / b);
  } else if constexpr (sizeof(Element<V>) == 4) {
    // A double holds the quotient of two 32-bit integers closely enough to truncate it.
    return b == -1 ? -a : convert<V>(convert<F64>(a) / convert<F64>(b));
  } else {
    return by_lane(a, b, [](i64 x, i64 y) { return y == -1 ? -x : x / y; });
  }
}

template <class V> INLINE V op_fmod(V a, V b) {
  if constexpr (kIsFloat<V>) return lanes_fmod(a, b);
  else return a - op_trunc_div(a, b) * b;
}

template <class V> INLINE Bool truncation_rounded_up(V rest, V b) {
  return op_ne(rest, V{}) & (op_lt(rest, V{}) ^ op_lt(b, V{}));
}

template <class V> INLINE V op_remainder(V a, V b) {
  const V rest = op_fmod(a, b);
  return select(truncation_rounded_up(rest, b), rest + b, rest);
}

template <class V> INLINE V op_floor_div(V a, V b) {
  const V rest = op_fmod(a, b);
  const V step = convert<V>(truncation_rounded_up(rest, b));  // -1 or 0
  if constexpr (kIsFloat<V>) return select(op_eq(b, V{}), a / b, op_round((a - rest) / b) + step);
  else return op_trunc_div(a, b) + step;
}

template <class V> INLINE Bool to_bool(V a) { return op_ne(a, V{}); }
template <class To> INLINE To from_bool(Bool a) { return convert<To>(-a); }

// Lookups. `offsets` count elements, and are in range in every lane.

template <class To, class Format> INLINE To read_one(const typename Format::Raw* from) {
  return convert<To>(Format::decode(splat<Vec<typename Format::Raw>>(*from)));
}

template <class To, class Format, class Offsets>
MOD_INLINE To gather(const typename Format::Raw* base, Offsets offsets) {
  using Raw = typename Format::Raw;
  const Offsets steps = offsets - offsets[0];
  // Most tables are read along the keys, or against them as in table[q_idx - kv_idx].
  if (!any(op_ne(steps, lane_numbers<Offsets>()))) {
    return convert<To>(Format::decode(load(base + offsets[0])));
  }
  if (!any(op_ne(steps, -lane_numbers<Offsets>()))) {
    return reversed(convert<To>(Format::decode(load(base + offsets[kLanes - 1]))));
  }
  Vec<Raw> raw;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) raw[lane] = base[offsets[lane]];
  return convert<To>(Format::decode(raw));
}

template <class Offsets, class V>
MOD_INLINE void scatter_add(double* base, Offsets offsets, V values, Bool active) {
  values = select(active, values, V{});
  UNROLL for (int lane = 0; lane < kLanes; ++lane) base[offsets[lane]] += values[lane];
}

template <class V> MOD_INLINE void add_lanes(double* to, V values) { *to += sum_of_lanes(values); }

// Rows.

template <class Offsets, class V> NOINLINE void move_total(double* base, Offsets offsets, V& total) {
  scatter_add(base, offsets, total, ~Bool{});
  total = V{};
}

// For a value that is the same in all lanes. Returns whether it has changed, down to a zero's sign.
template <class V> INLINE bool replace(V& kept, V value) {
  const bool changes = ((Bits<V>)kept)[0] != ((Bits<V>)value)[0];
  kept = value;
  return changes;
}

// The values of a tile that may also depend on the head. They are computed when a row asks for them.
// `Columns` has `fill`, which does so, `head_differs`, which says whether a head needs other values
// than the one before, and `flush`, which hands over the gradients that were summed for the values.
template <class Columns, class Captures> struct HeadColumns {
  const Captures* captures;
  i64 batch, first_key, head;  // The head is -1 until the first row.

  // Backward flushes before it comes here.
  void prepare(const Captures& c, i64 new_batch, i64 new_first_key) {
    captures = &c, batch = new_batch, first_key = new_first_key, head = -1;
  }

  INLINE bool move_to_head(i64 new_head) {
    if (new_head != head) change_head(new_head);
    return true;
  }

  NOINLINE void change_head(i64 new_head) {
    Columns& columns = static_cast<Columns&>(*this);
    const bool is_stale = columns.head_differs(*captures, new_head) || head < 0;
    if (is_stale) columns.flush();
    head = new_head;
    if (is_stale) columns.fill(*captures);
  }
};
