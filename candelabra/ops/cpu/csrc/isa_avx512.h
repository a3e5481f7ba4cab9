// The inner loops for AVX-512 with VNNI. isa_portable.h says what each computes.
#pragma once

#pragma GCC diagnostic ignored "-Wuninitialized"  // GCC 12 warns of its own intrinsics
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>

constexpr int FLOAT_ROWS = 8, INTEGER_ROWS = 8, INT8_ZERO = 128;

INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vec load(const Half* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
INLINE Vec load(const BFloat* from) { return (Vec)((Ints)_mm512_cvtepu16_epi32(read<__m256i>(from)) << 16); }
INLINE Vec load(const uint8_t* from) { return to_float((Ints)_mm512_cvtepu8_epi32(read<__m128i>(from))); }

INLINE Vec load(const E4M3* from) {
  __m256i shorts = _mm256_cvtepi8_epi16(read<__m128i>(from));
  return _mm512_cvtph_ps(_mm256_slli_epi16(shorts, 7) & _mm256_set1_epi16(~0x4000));
}

INLINE void store(Half* to, Vec x) {
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE float sum(Vec x) { return _mm512_reduce_add_ps(x); }
INLINE float largest(Vec x) { return _mm512_reduce_max_ps(x); }
INLINE bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }

template <int Bits>
INLINE void store_inputs(int8_t* to, Vec x) {
  __m128i bytes = _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x));
  if (Bits == 4) bytes = _mm_shuffle_epi8(bytes, _mm_set_epi64x(0x0f0d0b090e0c0a08, 0x0705030106040200));
  _mm_storeu_si128((__m128i*)to, bytes);
}

// A lane is one output's word. The instruction takes unsigned codes, and broadcasts four inputs from memory.
template <Kind K, int Block, int M>
INLINE void dot_block(Ints (&dots)[M][SIDES], const int32_t* words, const int8_t* const* x, long first) {
  const __m512i fp4 = _mm512_broadcast_i32x4(read<__m128i>(FP4_CODES));
  UNROLL for (int m = 0; m < M; m++) dots[m][0] = Ints{};
  UNROLL for (int k = 0; k < Block; k += 4) {
    __m512i w = read<__m512i>(words + k * bits_of(K) / 32 * TILE);
    w = K == INT8 ? w ^ _mm512_set1_epi8(-128) : (k % 8 ? _mm512_srli_epi16(w, 4) : w) & _mm512_set1_epi8(15);
    if (K == FP4) w = _mm512_shuffle_epi8(fp4, w);
    UNROLL for (int m = 0; m < M; m++) {  // given the intrinsic, GCC broadcasts with an instruction of its own
      asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(dots[m][0]) : "v"(w), "m"(*(const int8_t(*)[4])(x[m] + first + k)));
    }
  }
}
