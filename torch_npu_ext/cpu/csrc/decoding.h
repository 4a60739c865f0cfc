// The two products for a few query rows, as in decoding.
//
// They wait on memory, not on arithmetic. So they read K and V where they lie, kLanes rows at a
// time, and make one pass over those for each query row while the next ones are fetched.

// Each pass over a block fetches its share of the next one.
class Lookahead {
 public:
  explicit Lookahead(int passes) : share_((kLanes + passes - 1) / passes) {}

  INLINE void fetch(const Rows& rows, int block, int pass) const {
    const int next = block + kLanes;
    rows.prefetch<kToL1>(next + pass * share_, next + lesser((pass + 1) * share_, kLanes));
  }

 private:
  int share_;
};

// scores = queries @ keys^T, for the whole panels around the span.
static NOINLINE void dot_products(int count, Left queries, const Rows keys, Span span, Stored::Raw* spare,
                                  Real* scores) {
  const Lookahead lookahead(count);
  for (int first = span.first_column(); first < span.end_column(); first += kLanes) {
    const RowBlock block(keys, first, keys.count, spare);
    for (int r = 0; r < count; ++r) {
      lookahead.fetch(keys, first, r);
      RealV sums[kLanes];
      UNROLL for (int k = 0; k < kLanes; ++k) sums[k] = RealV{};
      for (i64 d = 0; d < keys.depth; d += kLanes) {
        const RealV query = load(queries.data + r * queries.row_stride + d);
        UNROLL for (int k = 0; k < kLanes; ++k) sums[k] += query * block.read(k, d);
      }
      store(scores + r * kScoreStride + first, sums_of_rows(sums));
    }
  }
}

// c = keep * c + weights @ values, for the whole vectors around the span.
static NOINLINE void weigh_values(int count, const Real* weights, const Rows values, Span span,
                                  Stored::Raw* spare, const Product c) {
  for (int r = 0; r < count; ++r) {
    Real* row = c.data + r * c.row_stride;
    for (i64 d = 0; d < c.columns; d += kLanes) store(row + d, c.keep ? load(row + d) * c.keep[r] : RealV{});
  }
  const Lookahead lookahead(count);
  for (int first = span.first & -kLanes; first < span.end; first += kLanes) {
    const RowBlock block(values, first, span.end, spare);
    for (int r = 0; r < count; ++r) {
      lookahead.fetch(values, first, r);
      Real* row = c.data + r * c.row_stride;
      RealV factors[kLanes];
      UNROLL for (int k = 0; k < kLanes; ++k) factors[k] = splat<RealV>(weights[r * kScoreStride + first + k]);
      for (i64 d = 0; d < values.depth; d += kLanes) {
        RealV sums[2] = {load(row + d), factors[0] * block.read(0, d)};
        UNROLL for (int k = 1; k < kLanes; ++k) sums[(k + 1) % 2] += factors[k] * block.read(k, d);
        store(row + d, sums[0] + sums[1]);
      }
    }
  }
}
