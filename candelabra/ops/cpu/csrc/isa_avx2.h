// The inner loops for AVX2 with FMA and F16C, with or without AVX-VNNI.
// isa_portable.h says what each computes.
#pragma once

#include <immintrin.h>

constexpr int FLOAT_ROWS = 6, INTEGER_ROWS = 4, UNPACKED_ROWS = 4;

INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE Vec load(const BFloat* from) { return (Vec)((Ints)_mm256_cvtepu16_epi32(read<__m128i>(from)) << 16); }
INLINE Ints widen(const uint8_t* from) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(from)); }
INLINE Ints widen(const int8_t* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(from)); }
INLINE Vec load(const E4M3* from) {
  return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(from)), 7) & _mm_set1_epi16(~0x4000));
}
INLINE void store(Half* to, Vec x) { _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

INLINE float sum(Vec x) {
  __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}

INLINE float largest(Vec x) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return _mm_max_ss(half, _mm_movehdup_ps(half))[0];
}

INLINE bool any(Ints mask) { return _mm256_movemask_ps((Vec)mask); }

template <bool EvenFirst>
INLINE void store_inputs(int8_t* to, Vec x) {
  __m256i whole = _mm256_cvtps_epi32(x);
  __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
  __m128i bytes = _mm_packs_epi16(shorts, shorts);
  if (EvenFirst) bytes = _mm_shuffle_epi8(bytes, _mm_set_epi64x(0, 0x0705030106040200));
  _mm_storel_epi64((__m128i*)to, bytes);
}

INLINE Words look_up(const uint8_t* table, Words indices) {
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), (__m256i)indices);
}

using Sums = Ints;

INLINE Ints broadcast(const void* from) { return (Ints)_mm256_broadcast_ss((const float*)from); }

#ifdef __AVXVNNI__

constexpr bool SHORT_SUMS = false;
constexpr int WIDE_CENTRE = 128;

template <bool Wide>
INLINE Ints multiply_add(Ints sums, Words codes, const int8_t* x) {
  if (Wide) codes ^= 0x80808080;
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)broadcast(x));
}

template <bool Wide>
INLINE Ints lane_sums(Ints sums) { return sums; }

#else

constexpr bool SHORT_SUMS = true;
constexpr int WIDE_CENTRE = 0;

INLINE Ints add_pairs(__m256i shorts) { return (Ints)_mm256_madd_epi16(shorts, _mm256_set1_epi16(1)); }

template <bool Wide>
INLINE Ints multiply_add(Ints sums, Words codes, const int8_t* x) {
  const __m256i w = (__m256i)codes, inputs = (__m256i)broadcast(x);
  if (Wide) {  // the instruction wants one side unsigned, so the weight's sign moves to the input
    sums += add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(inputs, w)));
  } else {
    sums = (Ints)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16(w, inputs));
  }
  asm("" : "+x"(sums));  // stops the compiler from regrouping the additions, which would spill its registers
  return sums;
}

template <bool Wide>
INLINE Ints lane_sums(Ints sums) { return Wide ? sums : add_pairs((__m256i)sums); }

#endif
