// What a step of the matrix product multiplies: two numbers or, where the processor has an instruction
// for it, two pairs of bfloat16. The sums are of `Real` either way.
//
// The generated prelude defines ALL_BFLOAT16, and the compiler flags BFLOAT16_PRODUCTS. Compilers
// older than those named here come with assemblers that do not know the instructions.

#if ALL_BFLOAT16 && defined(BFLOAT16_PRODUCTS) && (__GNUC__ >= 10 || __clang_major__ >= 11)
#define IN_PAIRS 1
#else
#define IN_PAIRS 0
#endif

constexpr int kPerStep = IN_PAIRS ? 2 : 1;
INLINE i64 steps_over(i64 elements) { return u64(elements + kPerStep - 1) / kPerStep; }

#if IN_PAIRS

using Operand = u32;  // The first of the pair lies in the low half.

INLINE void multiply_add(RealV& sum, Vec<Operand> a, Vec<Operand> b) {
#ifdef __aarch64__
  asm(".arch armv8.2-a+bf16\nbfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
#else
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
}

// Rounds to the nearest bfloat16. x86 makes zeros of subnormals.
INLINE Vec<u16> narrowed(RealV wide) {
  Vec<u16> narrow;
#ifdef __aarch64__
  asm(".arch armv8.2-a+bf16\nbfcvtn %0.4h, %1.4s" : "=w"(narrow) : "w"(wide));
#else
  asm("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(wide));
#endif
  return narrow;
}

#else

using Operand = Real;

INLINE void multiply_add(RealV& sum, RealV a, RealV b) { sum += a * b; }

#endif
