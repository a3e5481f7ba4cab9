// The inner loops for AVX2 with FMA and F16C. isa_portable.h says what each computes.
#pragma once

#include <immintrin.h>

constexpr int FLOAT_ROWS = 6, INTEGER_ROWS = 4, INT8_ZERO = 0;

INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE Vec load(const BFloat* from) { return (Vec)((Ints)_mm256_cvtepu16_epi32(read<__m128i>(from)) << 16); }
INLINE Vec load(const uint8_t* from) { return to_float((Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }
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

template <int Bits>
INLINE void store_inputs(int8_t* to, Vec x) {
  __m256i whole = _mm256_cvtps_epi32(x);
  __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
  __m128i bytes = _mm_packs_epi16(shorts, shorts);
  if (Bits == 4) bytes = _mm_shuffle_epi8(bytes, _mm_set_epi64x(0, 0x0705030106040200));
  _mm_storel_epi64((__m128i*)to, bytes);
}

// Stops the compiler from regrouping a chain of integer additions, which would spill its registers.
INLINE __m256i pinned(__m256i x) {
  asm("" : "+x"(x));
  return x;
}

// A lane is one output's word, and four inputs are broadcast to all lanes, so nothing is summed across lanes.
template <Kind K, int Block, int M>
INLINE void dot_block(Ints (&dots)[M][SIDES], const int32_t* words, const int8_t* const* x, long first) {
  constexpr int Bits = bits_of(K);
  const __m256i fp4 = _mm256_broadcastsi128_si256(read<__m128i>(FP4_CODES));
  const __m256i nibble = _mm256_set1_epi8(15), one = _mm256_set1_epi16(1);
  __m256i sums[M][2] = {};
  UNROLL for (int k = 0; k < Block; k += 4) {
    __m256i w[2];
    UNROLL for (int h = 0; h < 2; h++) {
      w[h] = read<__m256i>(words + k * Bits / 32 * TILE + h * LANES);
      if (Bits == 4) w[h] = (k % 8 ? _mm256_srli_epi16(w[h], 4) : w[h]) & nibble;
      if (K == FP4) w[h] = _mm256_shuffle_epi8(fp4, w[h]);
    }
    UNROLL for (int m = 0; m < M; m++) {
      __m256i input = _mm256_set1_epi32(read<int32_t>(x[m] + first + k));
      UNROLL for (int h = 0; h < 2; h++) {
        if (Bits == 4) {  // a 16-bit lane holds 16 products of 15 * 127, or fp4's 8 of 24 * 127
          sums[m][h] = pinned(_mm256_add_epi16(sums[m][h], _mm256_maddubs_epi16(w[h], input)));
        } else {  // the instruction wants one side unsigned, so the weight's sign moves to the input
          __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w[h]), _mm256_sign_epi8(input, w[h]));
          sums[m][h] = pinned(_mm256_add_epi32(sums[m][h], _mm256_madd_epi16(pairs, one)));
        }
      }
    }
  }
  UNROLL for (int m = 0; m < M; m++) {
    UNROLL for (int h = 0; h < 2; h++) dots[m][h] = (Ints)(Bits == 4 ? _mm256_madd_epi16(sums[m][h], one) : sums[m][h]);
  }
}
