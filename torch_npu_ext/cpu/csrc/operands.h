// What a step of the matrix product multiplies: two numbers or, where the processor has an instruction
// for it, two pairs of bfloat16. The sums are of `Real` either way.
//
// The generated prelude defines ALL_BFLOAT16, and the compiler flags BFLOAT16_PRODUCTS. On x86,
// compilers older than those named here come with assemblers that do not know the instructions.

#if ALL_BFLOAT16 && defined(BFLOAT16_PRODUCTS) && (defined(__aarch64__) || __GNUC__ >= 10 || __clang_major__ >= 11)
#define IN_PAIRS 1
#else
#define IN_PAIRS 0
#endif

constexpr int kPerStep = IN_PAIRS ? 2 : 1;
INLINE i64 steps_over(i64 elements) { return u64(elements + kPerStep - 1) / kPerStep; }

#if IN_PAIRS

using Operand = u32;  // The first of the pair lies in the low half.

#ifdef __aarch64__
// The instructions are given as numbers. Naming them would take a flag that older compilers refuse.
asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".set .Lv\\n, \\n\n"
    ".endr");
#endif

INLINE void multiply_add(RealV& sum, Vec<Operand> a, Vec<Operand> b) {
#ifdef __aarch64__
  asm(".inst 0x6e40fc00 | .L%0 | (.L%1 << 5) | (.L%2 << 16)" : "+w"(sum) : "w"(a), "w"(b));  // bfdot 4s, 8h, 8h
#else
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
}

// Rounds to the nearest bfloat16. x86 makes zeros of subnormals.
INLINE Vec<u16> narrowed(RealV wide) {
  Vec<u16> narrow;
#ifdef __aarch64__
  asm(".inst 0x0ea16800 | .L%0 | (.L%1 << 5)" : "=w"(narrow) : "w"(wide));  // bfcvtn 4h, 4s
#else
  asm("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(wide));
#endif
  return narrow;
}

#else

using Operand = Real;

INLINE void multiply_add(RealV& sum, RealV a, RealV b) { sum += a * b; }

#endif
