// E4M3 (fp8) and E2M1 (fp4) numbers as activations, on cards that know neither.
//
// With its sign at the top, and its exponent ending where an activation's does, a small float reads as itself
// times a power of two: the difference of the biases. That holds for subnormals too, and 16-bit arithmetic
// does not flush them. So one exact multiplication completes the change.
#pragma once
#include "common.cuh"

constexpr int ACT_MANTISSA = BF16 ? 7 : 10, ACT_BIAS = BF16 ? 127 : 15;
constexpr int FP8_BIAS = 7, FP4_BIAS = 1;
constexpr u32 SIGNS = 0x80008000;

// Two activations of 2 ** exponent.
DEVICE constexpr u32 powers_of_2(int exponent) { return u32(exponent + ACT_BIAS << ACT_MANTISSA) * 0x10001; }

// a * b + c for two pairs of activations. It is the only arithmetic that sm_80 has for bf16.
DEVICE u32 multiply_add2(u32 a, u32 b, u32 c) {
#if BF16
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
#else
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
#endif
    return a;
}

DEVICE u32 multiply2(u32 a, u32 b) { return multiply_add2(a, b, SIGNS); }  // adding -0 keeps a zero's sign

// The fields that start at `bit` of each half of `fields`, times 2 ** (their bias - ACT_BIAS).
template <int BITS> DEVICE u32 widen(u32 fields, int bit) {
    constexpr int LOWEST = ACT_MANTISSA - (BITS == 8 ? 3 : 1);
    constexpr u32 SIZES = ((1 << BITS - 1) - 1 << LOWEST) * 0x10001;
    const u32 moved = bit < LOWEST ? fields << LOWEST - bit : fields >> bit - LOWEST;
    return (fields << 16 - BITS - bit & SIGNS) | (moved & SIZES);
}

// The codes of NaN read as 480, so any byte gives a finite number.
DEVICE u32 from_fp8(u32 fields, int bit) {
    return multiply2(widen<8>(fields, bit), powers_of_2(ACT_BIAS - FP8_BIAS));
}

// The inverse of `from_fp8(fields, 0)`, for activations that fp8 holds exactly.
DEVICE u32 to_fp8(u32 pair) {
    const u32 small = multiply2(pair, powers_of_2(FP8_BIAS - ACT_BIAS));
    return (small & SIGNS) >> 8 | (small >> ACT_MANTISSA - 3 & 0x007f007f);
}

// The nearest number that fp8 holds, ties to even. Adding a large power of two pushes the other bits out.
DEVICE float round_to_fp8(float x) {
    const float size = min(fabsf(x), 448.f);
    const float large = max(__uint_as_float(__float_as_uint(size) & 0x7f800000), 0x1p-6f) * 0x1p20f;
    return copysignf(__fadd_rn(__fadd_rn(size, large), -large), x);
}
