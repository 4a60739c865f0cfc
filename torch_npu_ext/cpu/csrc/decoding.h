// The two products for a few query rows, as in decoding.
//
// They wait on memory, not on arithmetic. So they read K and V where they lie, kLanes rows at a
// time, and use each vector for several query rows while the next block is fetched. In a cache of
// pages the rows of a block lie a power of two apart, and would not stay in L1 for a second pass.

// A few rows of a block, and the same rows of the next. Those are asked for a line at a time, between
// the multiply-adds: a burst of requests would stall the core until most of them were served.
template <int K> class KeyGroup {
 public:
  INLINE KeyGroup(const RowBlock& block, const Stored::Raw* next_block, i64 next_stride, int first) {
    UNROLL for (int k = 0; k < K; ++k) rows_[k] = block.row(first + k), next_[k] = next_block + (first + k) * next_stride;
  }

  INLINE RealV read(int k, i64 d) const {
    __builtin_prefetch(next_[k] + d, 0, kToL1);
    return Stored::decode(load(rows_[k] + d));
  }

 private:
  const Stored::Raw *rows_[K], *next_[K];
};

// How many keys meet R query rows at once, so that all the sums or factors stay in registers.
template <int R> constexpr int kKeysAtOnce = kLanes < 4 || (R == 4 && kLanes < 16) ? 2 : 4;

template <int R>
NOINLINE void score_block(const Left queries, const RowBlock block, const Stored::Raw* next, i64 next_stride, i64 depth,
                          Real* scores) {
  constexpr int K = kKeysAtOnce<R>;
  RealV sums[R][kLanes];
  _Pragma("GCC unroll 1") for (int first = 0; first < kLanes; first += K) {
    const KeyGroup<K> keys(block, next, next_stride, first);
    RealV own[R][K] = {};
    for (i64 d = 0; d < depth; d += kLanes) {
      RealV query[R];
      UNROLL for (int r = 0; r < R; ++r) query[r] = load(queries.data + r * queries.row_stride + d);
      UNROLL for (int k = 0; k < K; ++k) {
        const RealV key = keys.read(k, d);
        UNROLL for (int r = 0; r < R; ++r) own[r][k] += query[r] * key;
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int k = 0; k < K; ++k) sums[r][first + k] = own[r][k];
    }
  }
  for (int r = 0; r < R; ++r) store(scores + r * kScoreStride, sums_of_rows(sums[r]));
}

template <int R>
NOINLINE void weigh_block(const Real* weights, const RowBlock block, const Stored::Raw* next, i64 next_stride, i64 depth,
                          Real* totals, i64 width) {
  constexpr int K = kKeysAtOnce<R>;
  _Pragma("GCC unroll 1") for (int first = 0; first < kLanes; first += K) {
    const KeyGroup<K> values(block, next, next_stride, first);
    RealV factors[R][K];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int k = 0; k < K; ++k) factors[r][k] = splat<RealV>(weights[r * kScoreStride + first + k]);
    }
    for (i64 d = 0; d < depth; d += kLanes) {
      RealV sums[R];
      UNROLL for (int r = 0; r < R; ++r) sums[r] = load(totals + r * width + d);
      UNROLL for (int k = 0; k < K; ++k) {
        const RealV value = values.read(k, d);
        UNROLL for (int r = 0; r < R; ++r) sums[r] += factors[r][k] * value;
      }
      UNROLL for (int r = 0; r < R; ++r) store(totals + r * width + d, sums[r]);
    }
  }
}

// The query rows are taken four, two or one at a time.
INLINE int rows_at_once(int left) { return left >= 4 ? 4 : left >= 2 ? 2 : 1; }

// scores = queries @ keys^T, for the whole vectors around the span.
static NOINLINE void dot_products(int count, Left queries, const Rows keys, Span span, Stored::Raw* spare,
                                  Real* scores) {
  for (int first = span.first_column(); first < span.end_column(); first += kLanes) {
    const RowBlock block(keys, first, 0, keys.count, spare);
    for (int r = 0, rows; r < count; r += rows) {
      rows = rows_at_once(count - r);
      (rows == 4 ? score_block<4> : rows == 2 ? score_block<2> : score_block<1>)(
          {queries.data + r * queries.row_stride, queries.row_stride}, block, keys.row(first + kLanes), keys.stride,
          keys.depth, scores + r * kScoreStride + first);
    }
  }
}

// c = keep * c + weights @ values, for the whole vectors around the span. The tile is summed apart,
// in `totals`: added to c one by one, small weights would be rounded away behind a large one.
static NOINLINE void weigh_values(int count, const Real* weights, const Rows values, Span span,
                                  Stored::Raw* spare, Real* totals, const Product c) {
  clear(totals, count * c.row_stride);
  for (int first = span.first_column(); first < span.end; first += kLanes) {
    const RowBlock block(values, first, span.first, span.end, spare);
    for (int r = 0, rows; r < count; r += rows) {
      rows = rows_at_once(count - r);
      (rows == 4 ? weigh_block<4> : rows == 2 ? weigh_block<2> : weigh_block<1>)(
          weights + r * kScoreStride + first, block, values.row(first + kLanes), values.stride, values.depth,
          totals + r * c.row_stride, c.row_stride);
    }
  }
  for (int r = 0; r < count; ++r) {
    for (i64 at = r * c.row_stride; at < (r + 1) * c.row_stride; at += kLanes) {
      store(c.data + at, c.keep ? load(c.data + at) * c.keep[r] + load(totals + at) : load(totals + at));
    }
  }
}
