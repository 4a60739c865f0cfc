// The elementary functions that are worth a vector form. The others call libm lane by lane.

template <class T> struct FloatLayout;
template <> struct FloatLayout<float> {
  static constexpr int kMantissaBits = 23, kBias = 127;
  // ln 2 in two parts. The first is short, so that its product with an exponent is exact.
  static constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
  static constexpr int kNegligibleLog2 = -101;
};
template <> struct FloatLayout<double> {
  static constexpr int kMantissaBits = 52, kBias = 1023;
  static constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;
  static constexpr int kNegligibleLog2 = -865;
};

constexpr double inverse_factorial(int n) { return n == 0 ? 1.0 : inverse_factorial(n - 1) / n; }

template <int Power, int Last, class V> INLINE V taylor_tail(V r) {
  constexpr Element<V> coefficient = inverse_factorial(Power);
  if constexpr (Power == Last) return splat<V>(coefficient);
  else return taylor_tail<Power + 1, Last>(r) * r + coefficient;
}

// (exp(r) - 1) / r for |r| <= ln(2) / 2, to the precision of the type.
template <class V> INLINE V exp_slope(V r) {
  return taylor_tail<1, sizeof(Element<V>) == 4 ? 7 : 13>(r);
}

// x = n ln 2 + rest
template <class V> struct Reduced {
  using T = Element<V>;
  using Layout = FloatLayout<T>;
  // Adding this rounds to an integer, which lands in the low bits with the exponent's bias on it.
  static constexpr T kRounder = T(i64{3} << (Layout::kMantissaBits - 1)) + Layout::kBias;
  static constexpr T kLog2E = 1.44269504088896340736;

  V rounded, rest;

  INLINE explicit Reduced(V x) : rounded(x * kLog2E + kRounder) {
    const V n = rounded - kRounder;
    rest = x - n * Layout::kLn2High - n * Layout::kLn2Low;
  }
  static INLINE V power_of_two(V rounded) { return (V)((Bits<V>)rounded << Layout::kMantissaBits); }
};

// exp(x) for x up to a few units. Weights too small to matter become exactly 0: as subnormals they would slow
// the matrix products down.
template <class V> INLINE V softmax_exp(V x) {
  using Steps = Reduced<V>;
  using Layout = typename Steps::Layout;
  constexpr Element<V> kNegligibleLog = Layout::kNegligibleLog2 / Steps::kLog2E;
  if constexpr (kSame<V, F32>) {
    // 2^f on [-1/2, 1/2], fitted for the least relative error, which is 9.2e-8.
    constexpr float kFit[] = {1.326472725e-3f, 9.671512688e-3f, 5.550733744e-2f, 2.402224208e-1f,
                              6.931469776e-1f, 1.0f};
    // The power of two is made too small by kLift, and the polynomial too large. At the clamp
    // the power's exponent field is then 0, and so is the weight, with no comparison.
    constexpr int kLiftLog2 = Layout::kBias + Layout::kNegligibleLog2;
    constexpr float kLift = 1 << kLiftLog2, kRounder = Steps::kRounder - kLiftLog2;
    x = vector_max(splat<V>(kNegligibleLog), x);
    const V rounded = x * Steps::kLog2E + kRounder, f = x * Steps::kLog2E - (rounded - kRounder);
    V value = splat<V>(kFit[0] * kLift);
    UNROLL for (int term = 1; term < 6; ++term) value = value * f + kFit[term] * kLift;
    return value * Steps::power_of_two(rounded);
  } else {
    const Steps reduced(x);
    const V weight = (exp_slope(reduced.rest) * reduced.rest + 1) * Steps::power_of_two(reduced.rounded);
    return select(convert<Bool>(x < kNegligibleLog), V{}, weight);
  }
}

// exp(rest) * 2^n, in two steps, since 2^n alone may overflow or be subnormal.
INLINE F32 scaled_exp(F32 rest, F32 n) {
  const I32 whole = convert<I32>(n), half = whole >> 1;
  return (exp_slope(rest) * rest + 1) * (F32)((half + 127) << 23) * (F32)((whole - half + 127) << 23);
}

// Keeps NaN.
INLINE F32 clamped(F32 x, float limit) {
  const F32 high = splat<F32>(limit), above = vector_max(-high, x);
  return high < above ? high : above;
}

INLINE F32 vector_exp(F32 x) {
  const Reduced<F32> reduced(clamped(x, 110));
  return scaled_exp(reduced.rest, reduced.rounded - reduced.kRounder);
}

INLINE F32 vector_exp2(F32 x) {
  x = clamped(x, 160);
  const F32 n = (x + Reduced<F32>::kRounder) - Reduced<F32>::kRounder;
  return scaled_exp((x - n) * 0.69314718056f, n);
}

// Soft-capping mostly asks for small arguments, which a polynomial serves without exp or a
// division. A lane's value does not depend on what the other lanes hold.
INLINE F32 vector_tanh(F32 x) {
  // tanh(x) / x in powers of x^2 up to |x| = 3/4, fitted for the least relative error, which is 3.2e-8.
  constexpr float kFit[] = {-4.769487886e-3f, 1.966491062e-2f, -5.339025735e-2f, 1.332652115e-1f,
                            -3.333306838e-1f, 1.0f};
  const F32 square = x * x;
  F32 ratio = splat<F32>(kFit[0]);
  UNROLL for (int term = 1; term < 6; ++term) ratio = ratio * square + kFit[term];
  const Bool is_large = convert<Bool>(square > 0.5625f);
  if (!any(is_large)) return x * ratio;

  const I32 sign = (I32)x & (I32)(-F32{});
  const F32 decay = softmax_exp(-2 * (F32)((I32)x ^ sign));
  return select(is_large, (F32)((I32)((1 - decay) / (1 + decay)) | sign), x * ratio);
}
