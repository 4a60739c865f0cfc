// The one matrix product that every kernel uses.
//
// It keeps kGroupRows x kPanelVectors accumulators in registers. Its right operand lies in panels
// of kPanel columns, and it takes any whole vectors of those.

constexpr int kGroupRows = 6;
#if VECTOR_BYTES == 64 || defined(__aarch64__)  // 32 registers
constexpr int kPanelVectors = 4;
#define UNROLL_STEPS _Pragma("GCC unroll 2")
#else
constexpr int kPanelVectors = 2;
#define UNROLL_STEPS _Pragma("GCC unroll 4")
#endif
constexpr int kPanel = kPanelVectors * kLanes;

// Rows of scores are this far apart, so that a column of them does not fall into few cache sets.
constexpr int kScoreStride = kTileKeys + 16;

template <class T> struct RowsOf {
  const T* data;
  i64 row_stride;
};
using Left = RowsOf<Operand>;

struct Right {
  Operand* data;
  i64 step, panel_stride;

  Right from_step(i64 first) const { return {data + first * step, step, panel_stride}; }
  Operand* at_column(u64 column) const { return data + column / kPanel * panel_stride + column % kPanel; }
};

struct Product {
  Real* data;
  i64 row_stride, first_column, end_column;
  const Real* keep;  // for each row, the factor on its old content; null to overwrite
  Real scale = 1;    // Pairs cannot be scaled as they are packed, so only their product reads this.
};

constexpr Real kKeepAll[kGroupRows] = {1, 1, 1, 1, 1, 1};

// A short group repeats its last row: with fewer sums in flight the loop would only wait on their
// latency.
//
// The empty asms in this file hide a pointer's origin. gcc would otherwise keep an offset for every
// access, and run out of registers.
struct LeftRows {
  const Operand* at[kGroupRows];

  INLINE LeftRows(const Operand* row, i64 row_stride, int count) {
    UNROLL for (int r = 0; r < kGroupRows; ++r) {
      asm("" : "+r"(row));
      at[r] = row;
      row += r + 1 < count ? row_stride : 0;
    }
  }
};

// Nearly all the time is spent in `add`, so the loops around it hold little else. That counts where
// two threads share a core's front end.
template <int Vectors> class Accumulators {
 public:
  INLINE Accumulators() {
    UNROLL for (int r = 0; r < kGroupRows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums_[r][v] = RealV{};
    }
  }

  INLINE void add(const LeftRows& left, i64 offset, const Operand* right) {
    Vec<Operand> across[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) across[v] = load(right + v * kLanes);
    UNROLL for (int r = 0; r < kGroupRows; ++r) {
      const Vec<Operand> factor = splat<Vec<Operand>>(left.at[r][offset]);
      UNROLL for (int v = 0; v < Vectors; ++v) multiply_add(sums_[r][v], factor, across[v]);
    }
  }

  INLINE void write(int count, Real* to, i64 row_stride, const Real* keep, Real scale) {
    if (IN_PAIRS && scale != 1) {
      UNROLL for (int r = 0; r < kGroupRows; ++r) {
        UNROLL for (int v = 0; v < Vectors; ++v) sums_[r][v] *= scale;
      }
    }
    UNROLL for (int r = 0; r < kGroupRows; ++r, to += row_stride) {
      if (r > 0 && r == count) break;
      asm("" : "+r"(to));
      if (keep) {
        const RealV factor = splat<RealV>(keep[r]);
        UNROLL for (int v = 0; v < Vectors; ++v) sums_[r][v] += factor * load(to + v * kLanes);
      }
      UNROLL for (int v = 0; v < Vectors; ++v) store(to + v * kLanes, sums_[r][v]);
    }
  }

 private:
  RealV sums_[kGroupRows][Vectors];
};

template <int Vectors>
INLINE void multiply_vectors(int count, const LeftRows& ends, i64 a_step, const Right& b, i64 steps, const Product& c) {
  if constexpr (Vectors > 1) {
    if (c.end_column < Vectors * kLanes) return multiply_vectors<Vectors - 1>(count, ends, a_step, b, steps, c);
  }
  Accumulators<Vectors> sums;
  const Operand* right = b.data;
  for (i64 offset = -steps * a_step; offset; offset += a_step, right += b.step) sums.add(ends, offset, right);
  sums.write(count, c.data, c.row_stride, c.keep, c.scale);
}

// For a part of one panel. Its strides are not constants, so that it is built once for all callers.
static NOINLINE void multiply_part(int count, const Left& a, i64 a_step, const Right& b, i64 steps, const Product& c,
                                   i64 first, i64 end) {
  multiply_vectors<kPanelVectors - 1>(count, {a.data + steps * a_step, a.row_stride, count}, a_step,
                                      {b.at_column(first), b.step}, steps,
                                      {c.data + first, c.row_stride, 0, end - first, c.keep, c.scale});
}

INLINE void multiply_rows(int count, const Left& a, i64 a_step, const Right& b, i64 b_step, i64 steps,
                          const Product& c) {
  const i64 first = lesser((c.first_column + kPanel - 1) & -kPanel, c.end_column);
  const i64 end = greater(c.end_column & -kPanel, first);
  if (c.first_column < first) multiply_part(count, a, a_step, b, steps, c, c.first_column, first);
  if (end < c.end_column) multiply_part(count, a, a_step, b, steps, c, end, c.end_column);
  const LeftRows left(a.data, a.row_stride, count);
  const Operand* panel = b.at_column(first);
  for (i64 column = first; column < end; column += kPanel, panel += b.panel_stride) {
    Accumulators<kPanelVectors> sums;
    const Operand* right = panel;
    UNROLL_STEPS for (i64 step = 0; step < steps; ++step, right += b_step) sums.add(left, step * a_step, right);
    sums.write(count, c.data + column, c.row_stride, c.keep, c.scale);
  }
}

// c = keep * c + a @ b, for 1 to kGroupRows rows. `b` lies one panel after another.
static NOINLINE void multiply(int count, const Left& a, const Right& b, i64 steps, const Product& c) {
  multiply_rows(count, a, 1, b, kPanel, steps, c);
}

// The same for columns of a tile of scores, and a `b` in any layout.
static NOINLINE void multiply_transposed(int count, const Operand* scores, const Right& b, i64 steps, const Product& c) {
  multiply_rows(count, {scores, 1}, kScoreStride, b, b.step, steps, c);
}
