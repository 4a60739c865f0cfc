// Packing tiles, and the one matrix product that every kernel uses.
//
// A product keeps kGroupRows x kPanelVectors accumulators in registers. Its right operand lies in
// panels of kPanel columns.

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

// Rows of q, k, v or a gradient, where they lie in their tensor.
struct Rows {
  const Stored::Raw* data;
  i64 count, stride, depth, depth_stride;

  Rows(const View<const Stored::Raw, 4>& tensor, i64 batch, i64 head, i64 first, i64 rows)
      : data(tensor.at(batch, head, first)),
        count(rows),
        stride(tensor.stride[2]),
        depth(tensor.size[3]),
        depth_stride(tensor.stride[3]) {}

  bool is_plain(i64 padded_depth) const { return depth_stride == 1 && depth == padded_depth; }

  // Zero beyond the depth.
  INLINE RealV read(i64 row, i64 d) const {
    const Stored::Raw* from = data + row * stride + d * depth_stride;
    if (__builtin_expect(depth_stride == 1 && d + kLanes <= depth, 1)) return Stored::decode(load(from));
    return read_strided<Stored>(from, depth_stride, depth - d);
  }
};

struct Left {
  const Real* data;
  i64 row_stride, step;
};

struct Right {
  const Real* data;
  i64 step, panel_stride;

  Right from_step(i64 first) const { return {data + first * step, step, panel_stride}; }
  Right from_column(i64 first) const { return {data + first / kPanel * panel_stride, step, panel_stride}; }
};

// Writes rows times `factor`, padded with zeros to whole panels, in the layout `to` describes.
NOINLINE Right pack(const Rows rows, Real factor, Real* to, i64 step, i64 panel_stride) {
  for (i64 row = 0; row < rows.count; ++row) {
    Real* panel = to + row * step;
    for (i64 d = 0; d < rows.depth; d += kPanel, panel += panel_stride) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        store(panel + v * kLanes, rows.read(row, d + v * kLanes) * factor);
      }
    }
  }
  return {to, step, panel_stride};
}

// One row after another. Serves as a left operand too.
INLINE Right pack_rows(const Rows& rows, Real factor, Real* to) {
  return pack(rows, factor, to, round_up(rows.depth, kPanel), kPanel);
}

// One panel after another, which a product then reads as a single stream.
INLINE Right pack_panels(const Rows& rows, Real factor, Real* to) {
  return pack(rows, factor, to, kPanel, kTileKeys * kPanel);
}

// Rows become columns, padded to whole panels by repeating the last.
NOINLINE Right pack_transposed(const Rows rows, Real* to) {
  const i64 panel_stride = round_up(rows.depth, kLanes) * kPanel;
  for (i64 first = 0; first < round_up(rows.count, kPanel); first += kLanes) {
    Real* column = to + first / kPanel * panel_stride + first % kPanel;
    for (i64 d = 0; d < rows.depth; d += kLanes) {
      RealV square[kLanes];
      UNROLL for (int r = 0; r < kLanes; ++r) square[r] = rows.read(lesser(first + r, rows.count - 1), d);
      transpose(square);
      UNROLL for (int r = 0; r < kLanes; ++r) store(column + (d + r) * kPanel, square[r]);
    }
  }
  return {to, kPanel, panel_stride};
}

struct Product {
  Real* data;
  i64 row_stride, columns;
  const Real* keep;  // for each row, the factor on its old content; null to overwrite
};

template <int Count> NOINLINE void multiply_rows(const Left a, const Right b, i64 steps, const Product c) {
  const Real* panel = b.data;
  for (i64 column = 0; column < c.columns; column += kPanel, panel += b.panel_stride) {
    RealV sums[Count][kPanelVectors] = {};
    const Real *left = a.data, *right = panel;
    _Pragma("GCC unroll 2") for (i64 step = 0; step < steps; ++step, left += a.step, right += b.step) {
      RealV across[kPanelVectors];
      UNROLL for (int v = 0; v < kPanelVectors; ++v) across[v] = load(right + v * kLanes);
      UNROLL for (int r = 0; r < Count; ++r) {
        const RealV factor = splat<RealV>(left[r * a.row_stride]);
        UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] += factor * across[v];
      }
    }
    UNROLL for (int r = 0; r < Count; ++r) {
      Real* to = c.data + r * c.row_stride + column;
      if (c.keep) {
        const RealV keep = splat<RealV>(c.keep[r]);
        UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] += keep * load(to + v * kLanes);
      }
      UNROLL for (int v = 0; v < kPanelVectors; ++v) store(to + v * kLanes, sums[r][v]);
    }
  }
}

// c = keep * c + a @ b, for at most kGroupRows rows.
NOINLINE void multiply(int rows, Left a, const Right& b, i64 steps, Product c) {
  while (rows > 0) {
    const int count = rows == kGroupRows ? rows : rows >= 4 ? 4 : rows >= 2 ? 2 : 1;
    (count == kGroupRows ? multiply_rows<kGroupRows>
     : count == 4        ? multiply_rows<4>
     : count == 2        ? multiply_rows<2>
                         : multiply_rows<1>)(a, b, steps, c);
    rows -= count;
    a.data += count * a.row_stride;
    c.data += count * c.row_stride;
    if (c.keep) c.keep += count;
  }
}

// Scores for a few rows, straight from the keys' own layout.
NOINLINE void dot_products(int count, const Right& queries, const Rows keys, i64 first_key, i64 key_count,
                           Real* scores) {
  const bool plain = keys.is_plain(round_up(keys.depth, kLanes));
  for (i64 first = first_key; first < first_key + key_count; first += kLanes) {
    const bool whole = plain && first + kLanes <= keys.count;
    for (int r = 0; r < count; ++r) {
      const Real* query = queries.data + r * queries.step;
      RealV sums[kLanes] = {};
      if (whole) {
        for (i64 d = 0; d < keys.depth; d += kLanes) {
          const Stored::Raw* key = keys.data + first * keys.stride + d;
          UNROLL for (int k = 0; k < kLanes; ++k, key += keys.stride) {
            sums[k] += load(query + d) * Stored::decode(load(key));
          }
        }
      } else {
        RealV ragged[kLanes] = {};
        for (i64 k = 0; k < lesser<i64>(kLanes, keys.count - first); ++k) {
          for (i64 d = 0; d < keys.depth; d += kLanes) ragged[k] += load(query + d) * keys.read(first + k, d);
        }
        UNROLL for (int k = 0; k < kLanes; ++k) sums[k] = ragged[k];
      }
      store(scores + r * kScoreStride + first, sums_of_rows(sums));
    }
  }
}
