// Vectors of kLanes elements, in the extension that gcc and clang share. No system header is
// included anywhere: parsing them would take longer than compiling the kernel.
//
// The generated prelude defines `Real`, the type that the kernel computes in. The compiler flags
// define VECTOR_BYTES.

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

using i8 = __INT8_TYPE__;
using u8 = __UINT8_TYPE__;
using i16 = __INT16_TYPE__;
using u16 = __UINT16_TYPE__;
using i32 = __INT32_TYPE__;
using u32 = __UINT32_TYPE__;
using i64 = __INT64_TYPE__;
using u64 = __UINT64_TYPE__;

constexpr int kLanes = VECTOR_BYTES / sizeof(Real);
constexpr Real kInfinity = __builtin_inff();

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;

template <class T> INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T greater(T a, T b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

template <class T> struct VectorTypes {
  typedef T Aligned __attribute__((vector_size(kLanes * sizeof(T))));
  typedef T Unaligned __attribute__((vector_size(kLanes * sizeof(T)), aligned(sizeof(T))));
};
template <class T> using Vec = typename VectorTypes<T>::Aligned;

template <class V> auto first_lane(V v) { return v[0]; }
template <class V> using Element = decltype(first_lane(V{}));
template <class V> constexpr bool kIsFloat = Element<V>(0.5) != Element<V>(0);

template <int Bytes> struct SignedOfSize { using Type = i32; };
template <> struct SignedOfSize<8> { using Type = i64; };
template <class V> using Bits = Vec<typename SignedOfSize<sizeof(V) / kLanes>::Type>;

using RealV = Vec<Real>;
using Bool = Bits<RealV>;  // all bits set, or none
using I32 = Vec<i32>;
using I64 = Vec<i64>;
using F32 = Vec<float>;
using F64 = Vec<double>;

template <class To, class From> INLINE To convert(From v) { return __builtin_convertvector(v, To); }

template <class T> INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorTypes<T>::Unaligned*>(from);
}
template <class T> INLINE void store(T* to, Vec<T> v) {
  *reinterpret_cast<typename VectorTypes<T>::Unaligned*>(to) = v;
}

// Subtracting zero keeps the sign of -0.0, so it compiles to nothing. Adding would not.
template <class V, class T> INLINE V splat(T value) { return static_cast<Element<V>>(value) - V{}; }

template <class V> INLINE V select(Bool condition, V a, V b) {
  const Bits<V> mask = convert<Bits<V>>(condition);
  return (V)(((Bits<V>)a & mask) | ((Bits<V>)b & ~mask));
}

// Gives `b` where either is NaN, as one instruction on x86. gcc finds that instruction by itself
// only if neither operand is a constant.
template <class V> INLINE V vector_max(V a, V b) {
#if defined(__AVX512F__) && !defined(__clang__)
  if constexpr (kSame<V, F32> && sizeof(V) == 64) return __builtin_ia32_maxps512_mask(a, b, a, -1, 4);
#endif
#if defined(__AVX__)
  if constexpr (kSame<V, F32> && sizeof(V) == 32) return __builtin_ia32_maxps256(a, b);
#endif
  return a > b ? a : b;
}

template <int... I> struct Lanes {};
template <int N, int... I> struct CountLanes : CountLanes<N - 1, N - 1, I...> {};
template <int... I> struct CountLanes<0, I...> { using Type = Lanes<I...>; };
using AllLanes = CountLanes<kLanes>::Type;

template <class V, int... I> INLINE V lane_numbers(Lanes<I...>) { return V{I...}; }
template <class V> INLINE V lane_numbers() { return lane_numbers<V>(AllLanes{}); }

// Lane i of the result is lane Pattern::at(i) of the concatenation of a and b.
template <class Pattern, class V, int... I> INLINE V permute(V a, V b, Lanes<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::at(I)...);
#else
  return __builtin_shuffle(a, b, Bits<V>{Pattern::at(I)...});
#endif
}
template <class Pattern, class V> INLINE V permute(V a, V b) {
  return permute<Pattern>(a, b, AllLanes{});
}

template <int Distance> struct Exchange {
  static constexpr int at(int i) { return i ^ Distance; }
};
template <int Size> struct EvenRuns {
  static constexpr int at(int i) { return i & Size ? kLanes + i - Size : i; }
};
template <int Size> struct OddRuns {
  static constexpr int at(int i) { return i & Size ? kLanes + i : i + Size; }
};

template <class V> INLINE V reversed(V v) { return permute<Exchange<kLanes - 1>>(v, v); }

template <int Distance = kLanes / 2, class V> INLINE Element<V> sum_of_lanes(V v) {
  if constexpr (Distance == 0) return v[0];
  else return sum_of_lanes<Distance / 2>(v + permute<Exchange<Distance>>(v, v));
}

template <int Distance = kLanes / 2, class V> INLINE Element<V> max_of_lanes(V v) {
  if constexpr (Distance == 0) return v[0];
  else return max_of_lanes<Distance / 2>(vector_max(v, permute<Exchange<Distance>>(v, v)));
}

template <int Distance = kLanes / 2, class V> INLINE Element<V> or_of_lanes(V v) {
  if constexpr (Distance == 0) return v[0];
  else return or_of_lanes<Distance / 2>(v | permute<Exchange<Distance>>(v, v));
}

INLINE bool any(Bool v) {
#if defined(__AVX512DQ__) && VECTOR_BYTES == 64
  typedef int Signs __attribute__((vector_size(64)));
  return __builtin_ia32_cvtd2mask512((Signs)v) != 0;
#elif defined(__AVX__) && VECTOR_BYTES == 32
  typedef float Signs __attribute__((vector_size(32)));
  return __builtin_ia32_movmskps256((Signs)v) != 0;
#else
  return or_of_lanes(v) != 0;
#endif
}

// Lane i becomes bit i.
INLINE u32 bits_of(Bool v) {
#if defined(__AVX512DQ__) && VECTOR_BYTES == 64
  typedef int Signs __attribute__((vector_size(64)));
  if constexpr (kLanes == 16) return __builtin_ia32_cvtd2mask512((Signs)v);
#elif defined(__AVX__) && VECTOR_BYTES == 32
  typedef float Signs __attribute__((vector_size(32)));
  if constexpr (kLanes == 8) return __builtin_ia32_movmskps256((Signs)v);
#endif
  return sum_of_lanes(v & splat<Bool>(1) << lane_numbers<Bool>());
}

// Transposes the square whose rows are these vectors.
template <int Size = kLanes / 2, class V> INLINE void transpose(V (&rows)[kLanes]) {
  if constexpr (Size > 0) {
    UNROLL for (int r = 0; r < kLanes; ++r) {
      if (r & Size) continue;
      const V upper = rows[r], lower = rows[r + Size];
      rows[r] = permute<EvenRuns<Size>>(upper, lower);
      rows[r + Size] = permute<OddRuns<Size>>(upper, lower);
    }
    transpose<Size / 2>(rows);
  }
}

// Lane r of the result is the sum of the lanes of rows[r]. Overwrites `rows`.
template <int Size = kLanes / 2> INLINE RealV sums_of_rows(RealV (&rows)[kLanes]) {
  if constexpr (Size == 0) {
    return rows[0];
  } else {
    UNROLL for (int r = 0; r < Size; ++r) {
      rows[r] = permute<EvenRuns<Size>>(rows[r], rows[r + Size]) +
                permute<OddRuns<Size>>(rows[r], rows[r + Size]);
    }
    return sums_of_rows<Size / 2>(rows);
  }
}
