// Reading and writing the element types that tensors hold.

template <class T> struct Plain {
  using Raw = T;
  static INLINE Vec<T> decode(Vec<T> raw) { return raw; }
  static INLINE Vec<T> encode(Vec<T> value) { return value; }
};

// gcc would convert each half of the vector apart.
template <class Narrow> INLINE Vec<u32> widen(Narrow raw) {
#if defined(__AVX512F__) && !defined(__clang__)
  typedef short ManyShorts __attribute__((vector_size(32)));
  typedef int Ints __attribute__((vector_size(64)));
  if constexpr (sizeof(raw) == 32) return (Vec<u32>)__builtin_ia32_pmovzxwd512_mask((ManyShorts)raw, Ints{}, -1);
#endif
#if defined(__AVX2__) && !defined(__clang__)
  typedef short Shorts __attribute__((vector_size(16)));
  if constexpr (sizeof(raw) == 16) return (Vec<u32>)__builtin_ia32_pmovzxwd256((Shorts)raw);
#endif
  return convert<Vec<u32>>(raw);
}

struct BFloat16 {
  using Raw = u16;
  static INLINE F32 decode(Vec<u16> raw) { return (F32)(widen(raw) << 16); }
  static INLINE Vec<u16> encode(F32 value) {
    const Vec<u32> bits = (Vec<u32>)value;
    const Vec<u32> nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return convert<Vec<u16>>(value != value ? splat<Vec<u32>>(0x7fc0) : nearest_even);
  }
};

// In integer arithmetic where there is no instruction. The compilers' own types for halves differ
// from target to target, and are often converted lane by lane.
struct Float16 {
  using Raw = u16;
  static constexpr i32 kRebias = (127 - 15) << 23;
  template <class Halves> static INLINE F32 decode(Halves raw) {
    if constexpr (2 * sizeof(raw) == VECTOR_BYTES) {
      F32 value;
#if defined(__AVX512F__) || (defined(__AVX2__) && VECTOR_BYTES == 32)  // F16C is older than AVX2
      asm("vcvtph2ps %1, %0" : "=x"(value) : "xm"(raw));
      return value;
#elif defined(__aarch64__) && VECTOR_BYTES == 16
      asm("fcvtl %0.4s, %1.4h" : "=w"(value) : "w"(raw));
      return value;
#endif
    }
    const I32 bits = (I32)widen(raw), size = bits & 0x7fff;
    I32 wide = (size << 13) + kRebias;
    wide = size >= 0x7c00 ? wide | 0x7f800000 : wide;
    wide = size < 0x0400 ? (I32)(convert<F32>(size) * 0x1p-24f) : wide;
    return (F32)(wide | ((bits & 0x8000) << 16));
  }
  static INLINE Vec<u16> encode(F32 value) {
    const I32 bits = (I32)value, size = bits & 0x7fffffff;
    I32 half = (size - kRebias + 0xfff + ((size >> 13) & 1)) >> 13;
    // Beside 0.5 a float's last place is worth 2^-24, the step between subnormal halves.
    const I32 subnormal = (I32)((F32)size + 0.5f) - 0x3f000000;
    half = (F32)size < 0x1p-14f ? subnormal : half;
    half = (F32)size >= 65520.0f ? splat<I32>(0x7c00) : half;
    half = value != value ? splat<I32>(0x7e00) : half;
    return convert<Vec<u16>>(half | ((bits >> 16) & 0x8000));
  }
};

// The two float8 types are only read. Each is a half with bits left out.
template <class Bytes> INLINE Vec<u16> widen_bytes(Bytes raw) {
#if defined(__AVX2__) && !defined(__clang__)  // gcc would convert lane by lane
  typedef char Chars __attribute__((vector_size(16)));
  typedef i64 Pair __attribute__((vector_size(16)));
  if constexpr (sizeof(raw) == 16) return (Vec<u16>)__builtin_ia32_pmovzxbw256((Chars)raw);
  if constexpr (sizeof(raw) == 8) return (Vec<u16>)__builtin_ia32_pmovzxbw128((Chars)Pair{(i64)raw, 0});
#endif
  return convert<Vec<u16>>(raw);
}

struct Float8E5M2 {
  using Raw = u8;
  template <class Bytes> static INLINE F32 decode(Bytes raw) { return Float16::decode(widen_bytes(raw) << 8); }
};

struct Float8E4M3 {
  using Raw = u8;
  template <class Bytes> static INLINE F32 decode(Bytes raw) {
    const Vec<u16> bits = widen_bytes(raw), size = bits & 0x7f;
    // The largest size stands for NaN, and only it carries into the half's top bit of exponent.
    const Vec<u16> half = (bits & 0x80) << 8 | (size | ((size + 1) & 0x80)) << 7;
    return Float16::decode(half) * 256.0f;  // The two exponents' biases differ by 8.
  }
};

template <class Format> INLINE RealV read_vector(const typename Format::Raw* from) {
  return convert<RealV>(Format::decode(load(from)));
}

// Lanes from `count` on are 0.
template <class Format>
NOINLINE RealV read_strided(const typename Format::Raw* from, i64 stride, i64 count) {
  if (stride == 1 && count >= kLanes) return read_vector<Format>(from);
  Vec<typename Format::Raw> raw{};
  for (i64 lane = 0; lane < lesser<i64>(count, kLanes); ++lane) raw[lane] = from[lane * stride];
  return convert<RealV>(Format::decode(raw));
}

// Writes `count` values, times `factor`, to consecutive elements.
template <class Format>
NOINLINE void write_row(typename Format::Raw* to, const Real* from, i64 count, Real factor) {
  for (i64 at = 0; at < count; at += kLanes) {
    const auto raw = Format::encode(load(from + at) * factor);
    if (at + kLanes <= count) store(to + at, raw);
    else for (i64 lane = 0; at + lane < count; ++lane) to[at + lane] = raw[lane];
  }
}
