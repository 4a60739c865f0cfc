// The two products for a few query rows, as in decoding.
//
// They wait on memory, not on arithmetic. So they read K and V where they lie, kLanes rows at a
// time, and use each vector for several query rows while a later block is fetched.

// Each was measured to be the faster: the first on AMD's Zen 5, and the second on Intel's Skylake.
#if defined(BFLOAT16_PRODUCTS) && defined(__x86_64__)
constexpr CacheLevel kDecodingFetches = kToL1;
#else
constexpr CacheLevel kDecodingFetches = kToL2;
#endif
// To hide the latency of memory, about this much must be on its way.
constexpr i64 kBytesAhead = 8 << 10;

// A few rows of a block, and the same rows of a later one. Those are asked for a line at a time, between
// the multiply-adds: a burst of requests would stall the core until most of them were served.
template <int K, class Format> class KeyGroup {
 public:
  using Raw = typename Format::Raw;

  INLINE KeyGroup(const RowBlock<Format>& block, const Raw* next_block, i64 next_stride, int first) {
    UNROLL for (int k = 0; k < K; ++k) rows_[k] = block.row(first + k), next_[k] = next_block + (first + k) * next_stride;
  }

  INLINE RealV read(int k, i64 d) const {
    __builtin_prefetch(next_[k] + d, 0, kDecodingFetches);
    return read_vector<Format>(rows_[k] + d);
  }

 private:
  const Raw *rows_[K], *next_[K];
};

// How many keys meet R query rows at once, so that all the sums or factors stay in registers.
template <int R> constexpr int kKeysAtOnce = kLanes < 4 || (R == 4 && kLanes < 16) ? 2 : 4;

template <int R>
NOINLINE void score_block(const RowsOf<Real> queries, const RowBlock<Keys> block, const Keys::Raw* next, i64 next_stride, i64 depth,
                          Real* scores) {
  constexpr int K = kKeysAtOnce<R>;
  RealV sums[R][kLanes];
  NO_UNROLL for (int first = 0; first < kLanes; first += K) {
    const KeyGroup<K, Keys> keys(block, next, next_stride, first);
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
NOINLINE void weigh_block(const Real* weights, const RowBlock<Values> block, const Values::Raw* next, i64 next_stride, i64 depth,
                          Real* totals, i64 width) {
  constexpr int K = kKeysAtOnce<R>;
  NO_UNROLL for (int first = 0; first < kLanes; first += K) {
    const KeyGroup<K, Values> values(block, next, next_stride, first);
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

// Query rows of one key head that see some of a tile. `head` counts from the strip's first.
struct DecodedGroup {
  int first_row, rows;
  i64 head;
  Span span;
};

// Calls `use` with each block that a group sees. The blocks come in the order in which they lie in a
// cache of pages: all heads of some tokens, and then those of the next tokens.
template <bool HidesOutsideSpan, class Format, class Use>
INLINE void for_each_block(const DecodedGroup* groups, int count, Rows<Format> rows, i64 head_stride, void* spare, Use use) {
  const auto* const first_head = rows.data;
  const i64 block_bytes = (groups[count - 1].head + 1) * kLanes * greater<i64>(rows.depth, 1) * sizeof *first_head;
  const i64 ahead = lesser<i64>(ceil_div(kBytesAhead, block_bytes) * kLanes, kTileKeys / 2);
  for (int first = 0; first < rows.count; first += kLanes) {
    const i64 later = first + ahead < kTileKeys ? first + ahead : first + ahead - kTileKeys + rows.next_tile;
    for (const DecodedGroup* group = groups; group < groups + count; ++group) {
      const Span span = group->span;
      if (first < span.first_column() || first >= span.end) continue;
      rows.data = first_head + group->head * head_stride;
      const RowBlock<Format> block(rows, first, HidesOutsideSpan ? span.first : 0, HidesOutsideSpan ? span.end : rows.count, spare);
      for (int r = 0, taken; r < group->rows; r += taken) {
        taken = rows_at_once(group->rows - r);
        use(taken, group->first_row + r, first, block, rows.row(later));
      }
    }
  }
}

// scores = queries @ keys^T, for the whole vectors around each span.
static NOINLINE void dot_products(const DecodedGroup* groups, int count, RowsOf<Real> queries, const Rows<Keys> keys, i64 head_stride,
                                  void* spare, Real* scores) {
  for_each_block<false>(groups, count, keys, head_stride, spare, [&](int rows, int row, int first, auto block, auto next) {
    (rows == 4 ? score_block<4> : rows == 2 ? score_block<2> : score_block<1>)(
        {queries.data + row * queries.row_stride, queries.row_stride}, block, next, keys.stride, keys.depth,
        scores + row * kScoreStride + first);
  });
}

// totals = weights @ values. The tile is summed apart: added to the running sums one by one, small
// weights would be rounded away behind a large one.
static NOINLINE void weigh_values(const DecodedGroup* groups, int count, const Real* weights, const Rows<Values> values,
                                  i64 head_stride, void* spare, Real* totals, i64 width) {
  for (int g = 0; g < count; ++g) clear(totals + groups[g].first_row * width, groups[g].rows * width);
  for_each_block<true>(groups, count, values, head_stride, spare, [&](int rows, int row, int first, auto block, auto next) {
    (rows == 4 ? weigh_block<4> : rows == 2 ? weigh_block<2> : weigh_block<1>)(
        weights + row * kScoreStride + first, block, next, values.stride, values.depth, totals + row * width, width);
  });
}
