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

// 2 * kLanes neighbouring elements, as two vectors in an order that suits the format.
template <class Format> struct Pair {
  static INLINE void read(const u16* from, F32* to) {
    to[0] = Format::decode(load(from)), to[1] = Format::decode(load(from + kLanes));
  }
  static INLINE void write(u16* to, const F32* from) {
    store(to, Format::encode(from[0])), store(to + kLanes, Format::encode(from[1]));
  }
};

// The even and the odd elements, which takes no shuffle.
template <> struct Pair<BFloat16> {
  static INLINE void read(const u16* from, F32* to) {
    Vec<u32> words;
    __builtin_memcpy(&words, from, sizeof words);
    to[0] = (F32)(words << 16), to[1] = (F32)(words & 0xffff0000);
  }
  static INLINE void write(u16* to, const F32* from) {
    const Vec<u32> words = rounded(from[0]) >> 16 | (rounded(from[1]) & 0xffff0000);
    __builtin_memcpy(to, &words, sizeof words);
  }

 private:
  static INLINE Vec<u32> rounded(F32 value) {
    const Vec<u32> bits = (Vec<u32>)value;
    return value != value ? splat<Vec<u32>>(0x7fc00000) : bits + 0x7fff + (bits >> 16 & 1);
  }
};

// The weighted sum of `routed` consecutive rows, plus the shared expert's row after them.
template <class Format>
void combine_rows(u16* to, const u16* rows, const float* weights, i64 routed, i64 hidden) {
  // Several vectors at once, because each sum is one long chain of additions. The rows come from
  // memory, in more streams than the processor follows by itself.
  constexpr int kVectors = 8, kStep = kVectors * kLanes, kLine = 32, kAhead = 8 * kLine;
  i64 at = 0;
  for (; at + kStep <= hidden; at += kStep) {
    F32 sums[kVectors] = {};
    for (i64 slot = 0; slot <= routed; ++slot) {
      const u16* row = rows + slot * hidden + at;
      const float weight = slot < routed ? weights[slot] : 1.0f;  // times 1 is exact
      const u16* next = row + kAhead + (at + kAhead < hidden ? 0 : routed * hidden);
      UNROLL for (int line = 0; line < kStep; line += kLine) __builtin_prefetch(next + line);
      UNROLL for (int v = 0; v < kVectors; v += 2) {
        F32 values[2];
        Pair<Format>::read(row + v * kLanes, values);
        sums[v] += values[0] * weight, sums[v + 1] += values[1] * weight;
      }
    }
    UNROLL for (int v = 0; v < kVectors; v += 2)
      Pair<Format>::write(to + at + v * kLanes, sums + v);
  }
  for (; at < hidden; at += kLanes) {
    F32 sum{};
    for (i64 slot = 0; slot <= routed; ++slot) {
      const float weight = slot < routed ? weights[slot] : 1.0f;
      sum += read_lanes<Format>(rows + slot * hidden + at, hidden - at) * weight;
    }
    write_lanes(to + at, Format::encode(sum), hidden - at);
  }
}
