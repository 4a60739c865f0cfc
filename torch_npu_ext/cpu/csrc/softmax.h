// The running softmax of the forward kernel.

// That of the rows of some strips.
struct Softmax {
  Real* max;
  RealV* sum;      // of exp(score - max), still spread over the lanes
  Real* weighted;  // [row][padded value depth]

  void allocate(Arena& arena, i64 rows, i64 width) {
    arena.take(max, rows);
    arena.take(sum, rows);
    arena.take(weighted, rows * width);
  }
  Softmax from_row(i64 row, i64 width) const { return {max + row, sum + row, weighted + row * width}; }
};

// A row that has seen nothing has a max of -inf, and -inf minus -inf is NaN.
INLINE Real shift_for(Real max) { return max == -kInfinity ? 0 : max; }

// So many rows take their steps together, as far as the registers go.
constexpr int kRowsTogether = kPanelVectors == 4 && kSame<Real, float> ? 3 : 2;

// Raises each row's max by a span of scores. `keep` gets the log of the factor on its earlier sums.
template <int R> INLINE void raise_maxima(const Real* scores, Span span, Real* maxima, Real* shifts, Real* keep) {
  RealV found[R];
  UNROLL for (int r = 0; r < R; ++r) found[r] = splat<RealV>(maxima[r]);
  for (i64 key = span.first_column(); key < span.end; key += kLanes) {
    UNROLL for (int r = 0; r < R; ++r) found[r] = vector_max(load(scores + r * kScoreStride + key), found[r]);
  }
  UNROLL for (int r = 0; r < R; ++r) {
    const Real max = max_of_lanes(found[r]);
    shifts[r] = shift_for(max), keep[r] = maxima[r] - shifts[r], maxima[r] = max;
  }
}

// Calls `put(row, key, weights)` for each vector of the span, and sums each row's weights.
template <int R, class Put> INLINE void exponentiate(const Real* scores, Span span, const Real* shifts, RealV* sums, Put put) {
  RealV shift[R], sum[R];
  UNROLL for (int r = 0; r < R; ++r) shift[r] = splat<RealV>(shifts[r]), sum[r] = RealV{};
  for (i64 key = span.first_column(); key < span.end; key += kLanes) {
    RealV weights[R];
    UNROLL for (int r = 0; r < R; ++r) weights[r] = load(scores + r * kScoreStride + key) - shift[r];
    softmax_exps(weights);
    UNROLL for (int r = 0; r < R; ++r) sum[r] += weights[r], put(r, key, weights[r]);
  }
  UNROLL for (int r = 0; r < R; ++r) sums[r] = sum[r];
}

// Folds `other` into `softmax`, for the same rows over other keys.
NOINLINE void merge(const Softmax& softmax, const Softmax& other, int rows, i64 width) {
  for (int r = 0; r < rows; ++r) {
    const Real max = greater(softmax.max[r], other.max[r]);
    const RealV keep = softmax_exp(RealV{softmax.max[r], other.max[r]} - shift_for(max));
    softmax.max[r] = max;
    softmax.sum[r] = softmax.sum[r] * keep[0] + other.sum[r] * keep[1];
    for (i64 at = r * width; at < (r + 1) * width; at += kLanes) {
      store(softmax.weighted + at, load(softmax.weighted + at) * keep[0] + load(other.weighted + at) * keep[1]);
    }
  }
}
