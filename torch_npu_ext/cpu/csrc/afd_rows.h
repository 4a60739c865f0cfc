// Arithmetic on a token's row. The device rounds each product and each sum, so this is built with
// -ffp-contract=off.

// The first `count` of kLanes elements; the others are 0.
template <class Format> INLINE F32 read_lanes(const typename Format::Raw* from, i64 count) {
  if (count >= kLanes) return Format::decode(load(from));
  return read_strided<Format>(from, 1, count);
}

template <class T> INLINE void write_lanes(T* to, Vec<T> values, i64 count) {
  if (count >= kLanes) return store(to, values);
  for (i64 lane = 0; lane < count; ++lane) to[lane] = values[lane];
}

// Writes `hidden` int8 values and returns their scale. `smoothing` may be null.
template <class Format>
float quantise_row(i8* to, const u16* row, const float* smoothing, i64 hidden) {
  const auto read = [&](i64 at) {
    const F32 values = read_lanes<Format>(row + at, hidden - at);
    return smoothing ? values * read_lanes<Plain<float>>(smoothing + at, hidden - at) : values;
  };
  // As integers, magnitudes keep their order and NaN is the largest, so it reaches the scale.
  I32 largest{};
  for (i64 at = 0; at < hidden; at += kLanes)
    largest = vector_max((I32)read(at) & 0x7fffffff, largest);
  const float ratio = 127.0f / ((F32)splat<I32>(max_of_lanes(largest)))[0];
  constexpr float kRounder = 0x1.8p23f;  // beside it, a float's last place is worth 1
  for (i64 at = 0; at < hidden; at += kLanes) {
    const F32 scaled = read(at) * ratio;
    const I32 rounded = (I32)(scaled + kRounder) - (I32)splat<F32>(kRounder);
    const I32 is_finite = ((I32)scaled & 0x7fffffff) < 0x7f800000;
    write_lanes(to + at, convert<Vec<i8>>(rounded & is_finite), hidden - at);
  }
  return 1.0f / ratio;
}

// Several vectors at once, because each sum is one long chain of additions.
template <class Format, int Vectors>
INLINE void combine_lanes(u16* to, const u16* rows, const float* weights, i64 routed, i64 hidden,
                          i64 count) {
  F32 sums[Vectors] = {};
  for (i64 slot = 0; slot < routed; ++slot, rows += hidden)
    UNROLL for (int v = 0; v < Vectors; ++v)
      sums[v] += read_lanes<Format>(rows + v * kLanes, count) * weights[slot];
  UNROLL for (int v = 0; v < Vectors; ++v) {
    const F32 shared = read_lanes<Format>(rows + v * kLanes, count);
    write_lanes(to + v * kLanes, Format::encode(sums[v] + shared), count);
  }
}

// The weighted sum of `routed` consecutive rows, plus the shared expert's row after them.
template <class Format>
void combine_rows(u16* to, const u16* rows, const float* weights, i64 routed, i64 hidden) {
  constexpr int kVectors = 8;
  i64 at = 0;
  for (; at + kVectors * kLanes <= hidden; at += kVectors * kLanes)
    combine_lanes<Format, kVectors>(to + at, rows + at, weights, routed, hidden, kLanes);
  for (; at < hidden; at += kLanes)
    combine_lanes<Format, 1>(to + at, rows + at, weights, routed, hidden, hidden - at);
}
