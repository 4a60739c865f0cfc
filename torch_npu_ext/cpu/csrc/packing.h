// Lays rows out for a product of single numbers. pair_packing.h has the same functions for pairs.

#if !IN_PAIRS

template <class Format> INLINE Left pack_left(const Rows<Format>& rows, Real scale, Real* to) { return copy_rows(rows, scale, to); }

// One row after another, which is how `pack_left` has left these.
template <class Format> INLINE Right as_right(const Rows<Format>&, Real* left, Real* /* spare */, i64 stride) {
  return {left, stride, kPanel};
}

// One panel after another, which a product then reads as a single stream. `to` holds whole panels.
template <class Format> INLINE Right pack_panels(const Rows<Format>& rows, Real scale, Real* to) {
  const Right panels{to, lesser<i64>(round_up(rows.depth, kLanes), kPanel), kTileKeys * kPanel};
  if constexpr (kSame<typename Format::Raw, Real>) {
    const bool is_one_panel = rows.depth == panels.step && rows.stride == panels.step && rows.depth_stride == 1;
    if (is_one_panel && scale == 1 && !rows.offsets) return {const_cast<Real*>(rows.data), panels.step, 0};
  }
  pack(rows, scale, to, panels.step, panels.panel_stride);
  return panels;
}

// Rows become columns, padded with zeros to whole vectors.
template <class Format> static NOINLINE Right pack_transposed(const Rows<Format> rows, void* spare, Real* to) {
  const i64 panel_stride = round_up(rows.depth, kLanes) * kPanel;
  for (u64 first = 0; first < rows.count; first += kLanes) {
    const RowBlock<Format> block(rows, first, 0, rows.count, spare);
    Real* column = to + first / kPanel * panel_stride + first % kPanel;
    for (i64 d = 0; d < rows.depth; d += kLanes, column += kLanes * kPanel) {
      RealV square[kLanes];
      UNROLL for (int r = 0; r < kLanes; ++r) square[r] = block.read(r, d);
      transpose(square);
      UNROLL for (int r = 0; r < kLanes; ++r) store(column + r * kPanel, square[r]);
    }
  }
  return {to, kPanel, panel_stride};
}

// A group's weights as a left operand. They take the place of its scores.
class WeightRows {
 public:
  INLINE void put(Real* scores, int row, i64 key, RealV weights) { store(scores + row * kScoreStride + key, weights); }

  // c = keep * c + weights @ b, over the keys of the span.
  INLINE void multiply_by(const Real* scores, int count, const Right& b, Span span, const Product& c, void* /* spare */) {
    multiply(count, {scores + span.first, kScoreStride}, b.from_step(span.first), span.keys(), c);
  }
};

// A strip's weights, or their gradients, for `multiply_transposed`. They are computed a group at a time.
struct WeightColumns {
  Real* steps;

  INLINE Real* group(int first_row) { return steps + first_row * kScoreStride; }
  INLINE void finish_group(int /* first_row */, int /* count */, Span) {}
};

#endif
