// The inner loops for 64-bit Arm with the dot-product extension. isa_portable.h says what each computes.
// A Vec is two registers.
#pragma once

#include <arm_neon.h>

constexpr int FLOAT_ROWS = 6, INTEGER_ROWS = 4, UNPACKED_ROWS = 0, WIDE_CENTRE = 0;
constexpr bool SHORT_SUMS = false;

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

INLINE Ints widen(int16x8_t x) { return join<Ints>(vmovl_s16(vget_low_s16(x)), vmovl_high_s16(x)); }
INLINE Ints widen(const uint8_t* from) { return widen((int16x8_t)vmovl_u8(vld1_u8(from))); }
INLINE Ints widen(const int8_t* from) { return widen(vmovl_s8(vld1_s8(from))); }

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

template <bool EvenFirst>
INLINE void store_inputs(int8_t* to, Vec x) {
  int8x8_t bytes = vmovn_s16(vmovn_high_s32(vmovn_s32(vcvtq_s32_f32(low(x))), vcvtq_s32_f32(high(x))));
  vst1_s8(to, EvenFirst ? vtbl1_s8(bytes, int8x8_t{0, 2, 4, 6, 1, 3, 5, 7}) : bytes);
}

INLINE Words look_up(const uint8_t* table, Words indices) {
  auto half = [&](float32x4_t four) { return vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)four); };
  return join<Words>(half(low((Vec)indices)), half(high((Vec)indices)));
}

// Two registers by name: GCC would keep a vector of this size in memory.
struct Sums { int32x4_t low, high; };

INLINE Sums broadcast(const void* from) {
  const int32x4_t x = vdupq_n_s32(read<int32_t>(from));
  return {x, x};
}

template <bool Wide>
INLINE Sums multiply_add(Sums sums, Words codes, const int8_t* x) {
  const int8x16_t inputs = (int8x16_t)broadcast(x).low;
  return {vdotq_s32(sums.low, (int8x16_t)uint32x4_t{codes[0], codes[1], codes[2], codes[3]}, inputs),
          vdotq_s32(sums.high, (int8x16_t)uint32x4_t{codes[4], codes[5], codes[6], codes[7]}, inputs)};
}

template <bool Wide>
INLINE Ints lane_sums(Sums sums) { return join<Ints>(sums.low, sums.high); }
