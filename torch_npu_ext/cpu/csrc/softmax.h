// The running softmax of the forward kernel.
//
// A row's weights are exp(score - base). The base is the row's max at some earlier time, and is only
// raised when a score exceeds it by kSlack. So most tiles neither reduce across the lanes nor rescale
// the row's sums, two long chains that nothing else can overlap.

// In bfloat16 only a weight of 1 is exact, so there a weight that stands out must become the base.
constexpr Real kSlack = IN_PAIRS ? 1 : 4;

// A row that has seen nothing has a base of -inf, and -inf minus -inf is NaN.
INLINE Real shift_for(Real base) { return base == -kInfinity ? 0 : base; }

// That of the rows of some strips.
struct Softmax {
  struct Row {
    RealV max, sum;  // still spread over the lanes
  };
  Real* base;
  Row* rows;
  Real* weighted;  // [row][padded value depth]

  void allocate(Arena& arena, i64 count, i64 width) {
    arena.take(base, count);
    arena.take(rows, count);
    arena.take(weighted, count * width);
  }
  Softmax from_row(i64 row, i64 width) const { return {base + row, rows + row, weighted + row * width}; }
};

// Adds a span of scores to the maxima of R rows. Returns true in the lanes that call for a new base.
template <int R> INLINE Bool raise_maxima(const Real* scores, Span span, const Real* bases, Softmax::Row* rows) {
  RealV found[R];
  UNROLL for (int r = 0; r < R; ++r) found[r] = rows[r].max;
  for (i64 key = span.first_column(); key < span.end; key += kLanes) {
    UNROLL for (int r = 0; r < R; ++r) found[r] = vector_max(load(scores + r * kScoreStride + key), found[r]);
  }
  RealV excess{};
  UNROLL for (int r = 0; r < R; ++r) rows[r].max = found[r], excess = vector_max(found[r] - bases[r], excess);
  return op_lt(splat<RealV>(kSlack), excess);
}

// Each row decides for itself, so that its last bits do not depend on later tokens. Returns whether
// earlier sums shrink, and then `keep` has the factor on each row's.
static NOINLINE bool raise_bases(int count, const Softmax& softmax, Real* keep) {
  bool shrinks = false;
  for (int r = 0; r < count; ++r) {
    const Real base = softmax.base[r], max = max_of_lanes(softmax.rows[r].max);
    const Real raised = softmax.base[r] = max - base > kSlack ? max : base;
    shrinks |= base != -kInfinity;
    keep[r] = base - shift_for(raised);
  }
  if (!shrinks) return false;
  for (int r = 0; r < count; r += kLanes) store(keep + r, softmax_exp(load(keep + r)));
  for (int r = 0; r < count; ++r) softmax.rows[r].sum *= keep[r];
  return true;
}

// With wide vectors a row alone is too short a loop.
constexpr int kRowsTogether = kLanes >= 16 ? kGroupRows : 1;

// Calls `put(row, key, weights)` for each vector of the span, and adds to each row's sum.
template <int R, class Put> INLINE void exponentiate(const Real* scores, Span span, const Real* bases, Softmax::Row* rows, Put put) {
  Real shifts[R];
  RealV sums[R];
  UNROLL for (int r = 0; r < R; ++r) shifts[r] = shift_for(bases[r]), sums[r] = RealV{};
  for (i64 key = span.first_column(); key < span.end; key += kLanes) {
    UNROLL for (int r = 0; r < R; ++r) {
      const RealV weights = softmax_exp(load(scores + r * kScoreStride + key) - shifts[r]);
      sums[r] += weights, put(r, key, weights);
    }
  }
  UNROLL for (int r = 0; r < R; ++r) rows[r].sum += sums[r];
}

// Folds `other` into `softmax`, for the same rows over other keys.
NOINLINE void merge(const Softmax& softmax, const Softmax& other, int rows, i64 width) {
  for (int r = 0; r < rows; ++r) {
    const Real base = greater(softmax.base[r], other.base[r]);
    const RealV keep = softmax_exp(RealV{softmax.base[r], other.base[r]} - shift_for(base));
    Softmax::Row &row = softmax.rows[r], &added = other.rows[r];
    softmax.base[r] = base;
    row = {vector_max(row.max, added.max), row.sum * keep[0] + added.sum * keep[1]};
    for (i64 at = r * width; at < (r + 1) * width; at += kLanes) {
      store(softmax.weighted + at, load(softmax.weighted + at) * keep[0] + load(other.weighted + at) * keep[1]);
    }
  }
}
