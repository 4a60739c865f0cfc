// Interval arithmetic, which decides a mask for a whole tile without visiting its positions.
// It is used only when all integers are known to fit in 32 bits, so nothing here overflows.

struct Bounds {
  i64 low, high;  // both included; a bool is 0 or 1
};

constexpr Bounds kAnyInteger{-(i64{1} << 31), i64{1} << 31};
constexpr Bounds kAnyBool{0, 1};

INLINE Bounds exactly(i64 value) { return {value, value}; }
INLINE Bounds hull(Bounds a, Bounds b) { return {lesser(a.low, b.low), greater(a.high, b.high)}; }
INLINE Bounds between(i64 a, i64 b) { return hull(exactly(a), exactly(b)); }
INLINE Bounds within_32_bits(Bounds a) {
  return {greater(a.low, kAnyInteger.low), lesser(a.high, kAnyInteger.high)};
}

INLINE Bounds bound_add(Bounds a, Bounds b) { return within_32_bits({a.low + b.low, a.high + b.high}); }
INLINE Bounds bound_neg(Bounds a) { return {-a.high, -a.low}; }
INLINE Bounds bound_sub(Bounds a, Bounds b) { return bound_add(a, bound_neg(b)); }
INLINE Bounds bound_mul(Bounds a, Bounds b) {
  return within_32_bits(
      hull(between(a.low * b.low, a.low * b.high), between(a.high * b.low, a.high * b.high)));
}
INLINE Bounds bound_minimum(Bounds a, Bounds b) { return {lesser(a.low, b.low), lesser(a.high, b.high)}; }
INLINE Bounds bound_maximum(Bounds a, Bounds b) { return {greater(a.low, b.low), greater(a.high, b.high)}; }
INLINE Bounds bound_abs(Bounds a) { return bound_maximum(bound_maximum(a, bound_neg(a)), exactly(0)); }

INLINE i64 floor_quotient(i64 a, i64 positive) { return a / positive - (a % positive < 0); }
INLINE Bounds bound_floor_div(Bounds a, Bounds b) {
  if (b.low != b.high || b.low <= 0) return kAnyInteger;
  return {floor_quotient(a.low, b.low), floor_quotient(a.high, b.low)};
}
INLINE Bounds bound_remainder(Bounds a, Bounds b) {
  if (b.low <= 0) return kAnyInteger;
  const Bounds quotient = bound_floor_div(a, b);
  if (quotient.low != quotient.high) return {0, b.high - 1};
  return {a.low - quotient.low * b.low, a.high - quotient.low * b.low};
}

INLINE Bounds bound_lt(Bounds a, Bounds b) { return {a.high < b.low, a.low < b.high}; }
INLINE Bounds bound_le(Bounds a, Bounds b) { return {a.high <= b.low, a.low <= b.high}; }
INLINE Bounds bound_not(Bounds a) { return {1 - a.high, 1 - a.low}; }
INLINE Bounds bound_and(Bounds a, Bounds b) { return bound_minimum(a, b); }
INLINE Bounds bound_or(Bounds a, Bounds b) { return bound_maximum(a, b); }
INLINE Bounds bound_eq(Bounds a, Bounds b) { return bound_and(bound_le(a, b), bound_le(b, a)); }
INLINE Bounds bound_ne(Bounds a, Bounds b) { return bound_not(bound_eq(a, b)); }
INLINE Bounds bound_where(Bounds condition, Bounds a, Bounds b) {
  return condition.low ? a : condition.high ? hull(a, b) : b;
}

// The least and greatest element of a box, if it is a line no longer than a few tiles. That
// settles document ids and padding. Scanning an area would cost as much as evaluating the mask.
template <class T, int Rank>
NOINLINE Bounds bound_load(const View<T, Rank>& tensor, const Bounds (&indices)[Rank ? Rank : 1], Bounds otherwise) {
  const T* first = tensor.data;
  i64 count = 1, stride = 0;
  for (int dim = 0; dim < Rank; ++dim) {
    const i64 low = greater<i64>(indices[dim].low, 0);
    const i64 high = lesser(indices[dim].high, tensor.size[dim] - 1);
    if (low > high || (low < high && count > 1)) return otherwise;
    if (low < high) count = high - low + 1, stride = tensor.stride[dim];
    first += low * tensor.stride[dim];
  }
  if (count > 4 * kTileKeys) return otherwise;
  Bounds found = exactly(*first);
  for (i64 at = 1; at < count; ++at) found = hull(found, exactly(first[at * stride]));
  return found;
}

struct Box {
  Bounds batch, head, q_idx, kv_idx;
};
