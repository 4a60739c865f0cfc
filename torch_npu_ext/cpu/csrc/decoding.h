// The two products for a few query rows, as in decoding.
//
// They wait on memory, not on arithmetic. So they read K and V where they lie, kLanes rows at a
// time, and make one pass over those for each query row while the next ones are fetched.

// One pass's share of the next block. It is asked for a column at a time, between the multiply-adds:
// a burst of requests would stall the core until most of them were served.
class Lookahead {
 public:
  INLINE Lookahead(const Rows& rows, int block, int pass, int share)
      : first_(rows.row(block + kLanes + pass * share)), stride_(rows.stride), share_(share) {}

  static int share_of(int passes) { return (kLanes + passes - 1) / passes; }

  INLINE void fetch(i64 d) const {
    if (d * sizeof(Stored::Raw) % kCacheLineBytes) return;
    for (int row = 0; row < share_; ++row) __builtin_prefetch(first_ + row * stride_ + d);
  }

 private:
  const Stored::Raw* first_;
  i64 stride_;
  int share_;
};

// scores = queries @ keys^T, for the whole vectors around the span.
static NOINLINE void dot_products(int count, Left queries, const Rows keys, Span span, Stored::Raw* spare,
                                  Real* scores) {
  const int share = Lookahead::share_of(count);
  for (int first = span.first_column(); first < span.end_column(); first += kLanes) {
    const RowBlock block(keys, first, 0, keys.count, spare);
    for (int r = 0; r < count; ++r) {
      const Lookahead lookahead(keys, first, r, share);
      RealV sums[kLanes];
      UNROLL for (int k = 0; k < kLanes; ++k) sums[k] = RealV{};
      for (i64 d = 0; d < keys.depth; d += kLanes) {
        lookahead.fetch(d);
        const RealV query = load(queries.data + r * queries.row_stride + d);
        UNROLL for (int k = 0; k < kLanes; ++k) sums[k] += query * block.read(k, d);
      }
      store(scores + r * kScoreStride + first, sums_of_rows(sums));
    }
  }
}

// c = keep * c + weights @ values, for the whole vectors around the span. The tile is summed apart,
// in `totals`: added to c one by one, small weights would be rounded away behind a large one.
static NOINLINE void weigh_values(int count, const Real* weights, const Rows values, Span span,
                                  Stored::Raw* spare, Real* totals, const Product c) {
  clear(totals, count * c.row_stride);
  const int share = Lookahead::share_of(count);
  for (int first = span.first_column(); first < span.end; first += kLanes) {
    const RowBlock block(values, first, span.first, span.end, spare);
    for (int r = 0; r < count; ++r) {
      const Lookahead lookahead(values, first, r, share);
      Real* row = totals + r * c.row_stride;
      RealV factors[kLanes];
      UNROLL for (int k = 0; k < kLanes; ++k) factors[k] = splat<RealV>(weights[r * kScoreStride + first + k]);
      for (i64 d = 0; d < values.depth; d += kLanes) {
        lookahead.fetch(d);
        RealV sums[2] = {load(row + d), factors[0] * block.read(0, d)};
        UNROLL for (int k = 1; k < kLanes; ++k) sums[(k + 1) % 2] += factors[k] * block.read(k, d);
        store(row + d, sums[0] + sums[1]);
      }
    }
  }
  for (int r = 0; r < count; ++r) {
    for (i64 at = r * c.row_stride; at < (r + 1) * c.row_stride; at += kLanes) {
      store(c.data + at, c.keep ? load(c.data + at) * c.keep[r] + load(totals + at) : load(totals + at));
    }
  }
}
