// Lays rows out for a product of pairs. Each function has its twin in packing.h.
//
// The two elements of a pair are neighbours along the dimension that a product sums over. One that is
// left over is paired with zero. `scale` is not applied here, but by the product.

#if IN_PAIRS

using Pairs = Vec<Operand>;

static NOINLINE Pairs read_few_pairs(const u16* from, i64 stride, i64 count) {
  u16 few[2 * kLanes] = {};
  count = lesser<i64>(count, 2 * kLanes);
  if (stride == 1) __builtin_memcpy(few, from, count * sizeof *from);
  else for (i64 at = 0; at < count; ++at) few[at] = from[at * stride];
  Pairs pairs;
  __builtin_memcpy(&pairs, few, sizeof pairs);
  return pairs;
}

// The elements of a row from `d` on.
INLINE Pairs read_pairs(const Rows<BFloat16>& rows, i64 row, i64 d) {
  const u16* from = rows.row(row) + d * rows.depth_stride;
  if (rows.depth_stride != 1 || d + 2 * kLanes > rows.depth) return read_few_pairs(from, rows.depth_stride, rows.depth - d);
  Pairs pairs;
  __builtin_memcpy(&pairs, from, sizeof pairs);
  return pairs;
}

static NOINLINE Left pack_left(const Rows<BFloat16> rows, Real /* scale */, Operand* to) {
  const i64 stride = round_up(steps_over(rows.depth), kLanes);
  for (i64 row = 0; row < rows.count; ++row) {
    for (i64 step = 0; step < stride; step += kLanes) store(to + row * stride + step, read_pairs(rows, row, 2 * step));
  }
  return {to, stride};
}

// Each step holds two rows.
static NOINLINE Right pack_right(const Rows<BFloat16> rows, const Right to) {
  const i64 whole_vectors = rows.depth_stride == 1 ? rows.depth & -kLanes : 0;
  const auto read = [&](const u16* row, i64 d) __attribute__((always_inline)) {
    if (d < whole_vectors) return widen(load(row + d));
    return (Pairs)read_strided<BFloat16>(row + d * rows.depth_stride, rows.depth_stride, rows.depth - d) >> 16;
  };
  for (i64 row = 0; row < rows.count; row += 2) {
    const u16 *first = rows.row(row), *second = row + 1 < rows.count ? rows.row(row + 1) : nullptr;
    const Right step = to.from_step(row / 2);
    for (i64 d = 0; d < rows.depth; d += kLanes) store(step.at_column(d), read(first, d) | (second ? read(second, d) << 16 : Pairs{}));
  }
  return to;
}

INLINE Right as_right(const Rows<BFloat16>& rows, Operand* /* left */, Operand* spare, i64 stride) {
  return pack_right(rows, {spare, stride, kPanel});
}

INLINE Right pack_panels(const Rows<BFloat16>& rows, Real /* scale */, Operand* to) {
  return pack_right(rows, {to, lesser<i64>(round_up(rows.depth, kLanes), kPanel), kTileKeys / 2 * kPanel});
}

static NOINLINE Right pack_transposed(const Rows<BFloat16> rows, void* /* spare */, Operand* to) {
  const i64 steps = round_up(steps_over(rows.depth), kLanes);
  const Right columns{to, kPanel, steps * kPanel};
  for (i64 first = 0; first < rows.count; first += kLanes) {
    for (i64 step = 0; step < steps; step += kLanes) {
      Pairs square[kLanes];
      for (int r = 0; r < kLanes; ++r) square[r] = first + r < rows.count ? read_pairs(rows, first + r, 2 * step) : Pairs{};
      transpose(square);
      UNROLL for (int r = 0; r < kLanes; ++r) store(columns.at_column(first) + (step + r) * kPanel, square[r]);
    }
  }
  return columns;
}

class WeightRows {
 public:
  INLINE void put(Real* /* scores */, int row, i64 key, RealV weights) {
    const Vec<u16> narrow = narrowed(weights);
    __builtin_memcpy(pairs_[row] + u64(key) / 2, &narrow, sizeof narrow);
  }

  // A key outside the span may share a step with one inside. Its weight is 0, but it may hold NaN,
  // as the unused rows of a cache do. So it is taken out of `b` meanwhile.
  INLINE void multiply_by(const Real* /* scores */, int count, const Right& b, Span span, const Product& c, void* spare) {
    aside_ = static_cast<Operand*>(spare);
    if ((span.first | span.end) % 2) clear(aside_, c.end_column);
    const int first = span.first / 2, end = steps_over(span.end);
    const Right last = b.from_step(end - 1);
    if (span.first % 2) set_aside(b.from_step(first), 0x0000ffff, c.end_column);
    if (span.end % 2) set_aside(last, 0xffff0000, c.end_column);
    multiply(count, {pairs_[0] + first, kStride}, b.from_step(first), end - first, c);
    if (span.first % 2) set_aside(b.from_step(first), 0x0000ffff, c.end_column);
    if (span.end % 2) set_aside(last, 0xffff0000, c.end_column);
  }

 private:
  static constexpr int kStride = kTileKeys / 2;

  // Exchanges one half of each pair with `aside_`.
  NOINLINE void set_aside(const Right step, u32 half, i64 width) {
    for (i64 d = 0; d < width; d += kLanes) {
      const Pairs inside = load(step.at_column(d)), outside = load(aside_ + d), moved = (inside ^ outside) & half;
      store(step.at_column(d), inside ^ moved), store(aside_ + d, outside ^ moved);
    }
  }

  alignas(64) Operand pairs_[kGroupRows][kStride];
  Operand* aside_;
};

struct WeightColumns {
  Operand* steps;
  alignas(64) Real wide[kGroupRows * kScoreStride];

  INLINE Real* group(int /* first_row */) { return wide; }

  NOINLINE void finish_group(int first_row, int count, Span span) {
    for (int r = 0; r < count; r += 2) {
      Operand* step = steps + (first_row + r) / 2 * kScoreStride;
      for (i64 key = span.first_column(); key < span.end; key += kLanes) {
        const Real* first = wide + r * kScoreStride + key;
        const RealV second = r + 1 < count ? load(first + kScoreStride) : RealV{};
        store(step + key, widen(narrowed(load(first))) | widen(narrowed(second)) << 16);
      }
    }
  }
};

#endif
