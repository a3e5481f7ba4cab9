// The inner loops for 64-bit Arm with the dot-product extension. isa_portable.h says what each computes.
// A Vec is two registers.
#pragma once

#include <arm_neon.h>

constexpr int FLOAT_ROWS = 6, INTEGER_ROWS = 4, INT8_ZERO = 0;

INLINE float32x4_t low(Vec x) { return float32x4_t{x[0], x[1], x[2], x[3]}; }
INLINE float32x4_t high(Vec x) { return float32x4_t{x[4], x[5], x[6], x[7]}; }

template <class Whole = Vec, class Part>
INLINE Whole join(Part a, Part b) {
  const Part both[2] = {a, b};
  return read<Whole>(both);
}

INLINE Vec fma(Vec a, Vec b, Vec c) {
  return join(vfmaq_f32(low(c), low(a), low(b)), vfmaq_f32(high(c), high(a), high(b)));
}

INLINE Vec from_half(float16x8_t x) { return join(vcvt_f32_f16(vget_low_f16(x)), vcvt_high_f32_f16(x)); }
INLINE Vec load(const Half* from) { return from_half(read<float16x8_t>(from)); }
INLINE Vec load(const uint8_t* from) { return to_float(__builtin_convertvector(read<Bytes>(from), Ints)); }

INLINE Vec load(const BFloat* from) {
  uint16x8_t bits = read<uint16x8_t>(from);
  return join(vshll_n_u16(vget_low_u16(bits), 16), vshll_high_n_u16(bits, 16));
}

INLINE Vec load(const E4M3* from) {
  return from_half((float16x8_t)(vshll_n_s8(read<int8x8_t>(from), 7) & ~0x4000));
}

INLINE void store(Half* to, Vec x) {
  vst1q_u16(&to->bits, (uint16x8_t)vcvt_high_f16_f32(vcvt_f16_f32(low(x)), high(x)));
}

INLINE float sum(Vec x) { return vaddvq_f32(low(x) + high(x)); }
INLINE float largest(Vec x) { return vmaxnmvq_f32(vmaxnmq_f32(low(x), high(x))); }
INLINE bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)low((Vec)mask) | (uint32x4_t)high((Vec)mask)); }

template <int Bits>
INLINE void store_inputs(int8_t* to, Vec x) {
  int8x8_t bytes = vmovn_s16(vmovn_high_s32(vmovn_s32(vcvtq_s32_f32(low(x))), vcvtq_s32_f32(high(x))));
  vst1_s8(to, Bits == 4 ? vtbl1_s8(bytes, int8x8_t{0, 2, 4, 6, 1, 3, 5, 7}) : bytes);
}

// A lane is one output's word, and `sdot` takes its four inputs from one lane of another register.
template <Kind K, int Block, int M>
INLINE void dot_block(Ints (&dots)[M][SIDES], const int32_t* words, const int8_t* const* x, long first) {
  const int8x16_t fp4 = vld1q_s8(FP4_CODES);
  int32x4_t sums[M][4] = {};
  UNROLL for (int k = 0; k < Block; k += 8) {
    UNROLL for (int q = 0; q < 4; q++) {
      const int32_t* at = words + k * bits_of(K) / 32 * TILE + 4 * q;
      int8x16_t early = read<int8x16_t>(at), late = K == INT8 ? read<int8x16_t>(at + TILE) : early;
      if (K != INT8) early &= 15, late = (int8x16_t)vshrq_n_u8((uint8x16_t)late, 4);
      if (K == FP4) early = vqtbl1q_s8(fp4, (uint8x16_t)early), late = vqtbl1q_s8(fp4, (uint8x16_t)late);
      UNROLL for (int m = 0; m < M; m++) {
        int8x8_t inputs = vld1_s8(x[m] + first + k);
        sums[m][q] = vdotq_lane_s32(vdotq_lane_s32(sums[m][q], early, inputs, 0), late, inputs, 1);
      }
    }
  }
  UNROLL for (int m = 0; m < M; m++) {
    UNROLL for (int h = 0; h < SIDES; h++) dots[m][h] = join<Ints>(sums[m][2 * h], sums[m][2 * h + 1]);
  }
}
