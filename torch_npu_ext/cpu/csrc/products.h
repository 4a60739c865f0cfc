// The one matrix product that every kernel uses.
//
// It keeps kGroupRows x kPanelVectors accumulators in registers. Its right operand lies in panels
// of kPanel columns.

#if VECTOR_BYTES == 64
constexpr int kGroupRows = 8, kPanelVectors = 2;
#elif defined(__aarch64__)
constexpr int kGroupRows = 6, kPanelVectors = 4;
#else
constexpr int kGroupRows = 6, kPanelVectors = 2;
#endif
constexpr int kPanel = kPanelVectors * kLanes;

// Rows of scores are this far apart, so that a column of them does not fall into few cache sets.
constexpr int kScoreStride = kTileKeys + 16;

struct Left {
  const Real* data;
  i64 row_stride;
};

struct Right {
  const Real* data;
  i64 step, panel_stride;

  Right from_step(i64 first) const { return {data + first * step, step, panel_stride}; }
  Right from_column(i64 first) const { return {data + first / kPanel * panel_stride, step, panel_stride}; }
};

struct Product {
  Real* data;
  i64 row_stride, columns;
  const Real* keep;  // for each row, the factor on its old content; null to overwrite
};

// Nearly all the time is spent here, so the loop holds little but loads and multiply-adds. That
// counts where two threads share a core's front end. A short group repeats its last row: with
// fewer sums in flight the loop would only wait on their latency.
//
// Each empty asm hides a pointer's origin. gcc would otherwise keep an offset for every access,
// and run out of registers.
INLINE void multiply_rows(int count, const Left& a, i64 a_step, const Right& b, i64 b_step, i64 steps,
                          const Product c) {
  const Real* left[kGroupRows];
  UNROLL for (int r = 0; r < kGroupRows; ++r) {
    left[r] = a.data + lesser(r, count - 1) * a.row_stride;
    asm("" : "+r"(left[r]));
  }
  const Real* panel = b.data;
  for (i64 column = 0; column < c.columns; column += kPanel, panel += b.panel_stride) {
    RealV sums[kGroupRows][kPanelVectors];
    UNROLL for (int r = 0; r < kGroupRows; ++r) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = RealV{};
    }
    const Real* right = panel;
    _Pragma("GCC unroll 4") for (i64 step = 0; step < steps; ++step, right += b_step) {
      RealV across[kPanelVectors];
      UNROLL for (int v = 0; v < kPanelVectors; ++v) across[v] = load(right + v * kLanes);
      UNROLL for (int r = 0; r < kGroupRows; ++r) {
        const RealV factor = splat<RealV>(left[r][step * a_step]);
        UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] += factor * across[v];
      }
    }
    Real* to = c.data + column;
    UNROLL for (int r = 0; r < kGroupRows; ++r, to += c.row_stride) {
      if (r == count) break;
      asm("" : "+r"(to));
      if (c.keep) {
        const RealV keep = splat<RealV>(c.keep[r]);
        UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] += keep * load(to + v * kLanes);
      }
      UNROLL for (int v = 0; v < kPanelVectors; ++v) store(to + v * kLanes, sums[r][v]);
    }
  }
}

// c = keep * c + a @ b, for 1 to kGroupRows rows. `b` lies one panel after another.
static NOINLINE void multiply(int count, const Left& a, const Right& b, i64 steps, const Product& c) {
  multiply_rows(count, a, 1, b, kPanel, steps, c);
}

// The same for columns of a tile of scores, and a `b` in any layout.
static NOINLINE void multiply_transposed(int count, const Real* scores, const Right& b, i64 steps, const Product& c) {
  multiply_rows(count, {scores, 1}, kScoreStride, b, b.step, steps, c);
}
