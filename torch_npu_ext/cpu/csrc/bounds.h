// Interval arithmetic, which decides a mask for a whole tile without visiting its positions.
// Integers in mods wrap, so a result that may overflow is bounded by nothing but its type.

struct Bounds {
  i64 low, high;  // both included; a bool is 0 or 1
};

constexpr Bounds kAnyInteger{-__INT64_MAX__ - 1, __INT64_MAX__};
constexpr Bounds kAnyInt32{-__INT32_MAX__ - 1, __INT32_MAX__};
constexpr Bounds kAnyBool{0, 1};

INLINE Bounds exactly(i64 value) { return {value, value}; }
INLINE Bounds hull(Bounds a, Bounds b) { return {lesser(a.low, b.low), greater(a.high, b.high)}; }
INLINE Bounds as_int32(Bounds a) { return a.low < kAnyInt32.low || a.high > kAnyInt32.high ? kAnyInt32 : a; }

INLINE Bounds bound_add(Bounds a, Bounds b) {
  Bounds sum;
  const bool wraps = __builtin_add_overflow(a.low, b.low, &sum.low) | __builtin_add_overflow(a.high, b.high, &sum.high);
  return wraps ? kAnyInteger : sum;
}
INLINE Bounds bound_neg(Bounds a) { return a.low == kAnyInteger.low ? kAnyInteger : Bounds{-a.high, -a.low}; }
INLINE Bounds bound_sub(Bounds a, Bounds b) { return bound_add(a, bound_neg(b)); }
INLINE Bounds bound_times(Bounds a, i64 factor) {
  i64 first, second;
  const bool wraps = __builtin_mul_overflow(a.low, factor, &first) | __builtin_mul_overflow(a.high, factor, &second);
  return wraps ? kAnyInteger : hull(exactly(first), exactly(second));
}
INLINE Bounds bound_mul(Bounds a, Bounds b) { return hull(bound_times(a, b.low), bound_times(a, b.high)); }
INLINE Bounds bound_minimum(Bounds a, Bounds b) { return {lesser(a.low, b.low), lesser(a.high, b.high)}; }
INLINE Bounds bound_maximum(Bounds a, Bounds b) { return {greater(a.low, b.low), greater(a.high, b.high)}; }
INLINE Bounds bound_abs(Bounds a) {
  if (a.low == kAnyInteger.low) return kAnyInteger;  // The lowest integer is its own negation.
  return bound_maximum(bound_maximum(a, bound_neg(a)), exactly(0));
}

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

// The elements that a lookup may read in a box, if they form a line no longer than a strip. That
// settles document ids and padding. Scanning an area would cost as much as evaluating the mask.
template <class T> struct Line {
  const T* first;
  i64 count, stride;  // The count is 0 if they form no such line.
};

template <class T, int Rank>
NOINLINE Line<T> line_of(const View<const T, Rank>& tensor, const Bounds (&indices)[Rank ? Rank : 1]) {
  Line<T> line{tensor.data, 1, 0};
  for (int dim = 0; dim < Rank; ++dim) {
    const i64 low = greater<i64>(indices[dim].low, 0);
    const i64 high = lesser(indices[dim].high, tensor.size[dim] - 1);
    if (low > high || (low < high && line.count > 1)) return {};
    if (low < high) line.count = high - low + 1, line.stride = tensor.stride[dim];
    line.first += low * tensor.stride[dim];
  }
  return line.count > 8 * kTileKeys ? Line<T>{} : line;
}

template <class T> NOINLINE Bounds bound_load(const Line<T>& line, Bounds otherwise) {
  if (!line.count) return otherwise;
  constexpr int kAtOnce = VECTOR_BYTES / sizeof(i64);  // gcc compares a wider vector lane by lane.
  typedef T Some __attribute__((vector_size(kAtOnce * sizeof(T))));
  Bounds found = exactly(*line.first);
  i64 at = 0;
  if (line.stride == 1 && line.count >= kAtOnce) {
    Some low = Some{} + *line.first, high = low, next;
    for (; at + kAtOnce <= line.count; at += kAtOnce) {
      __builtin_memcpy(&next, line.first + at, sizeof next);
      low = next < low ? next : low, high = next > high ? next : high;
    }
    for (int lane = 0; lane < kAtOnce; ++lane) found = hull(found, {low[lane], high[lane]});
  }
  for (; at < line.count; ++at) found = hull(found, exactly(line.first[at * line.stride]));
  return found;
}

constexpr int kMostRuns = 32;

// Lists the value of each run of equal elements. Returns their number, or 0 if they are too many.
template <class T> NOINLINE int list_runs(const Line<T>& line, i64* values) {
  int runs = 0;
  for (i64 at = 0; at < line.count; ++at) {
    const i64 value = line.first[at * line.stride];
    if (runs && value == values[runs - 1]) continue;
    if (runs == kMostRuns) return 0;
    values[runs++] = value;
  }
  return runs;
}

// Sharpens the bounds of `a == b`. Ids in no order, such as hashes, have ranges that overlap even
// where the two lines share no id.
template <class A, class B> NOINLINE Bounds bound_same(Bounds by_range, const Line<A>& a, const Line<B>& b) {
  if (by_range.low == by_range.high) return by_range;
  i64 in_a[kMostRuns], in_b[kMostRuns];
  const int a_runs = list_runs(a, in_a), b_runs = list_runs(b, in_b);
  bool may_meet = !a_runs || !b_runs;
  for (int m = 0; m < a_runs; ++m) {
    for (int n = 0; n < b_runs; ++n) may_meet |= in_a[m] == in_b[n];
  }
  return {0, may_meet};
}

struct Box {
  Bounds batch, head, q_idx, kv_idx;
};
