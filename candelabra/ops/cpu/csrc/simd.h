// Vectors of eight lanes. What needs particular instructions is in one isa_*.h; the rest is written once.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Vec = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
constexpr int LANES = 8;
constexpr int TILE = 2 * LANES;  // outputs that a matrix keeps side by side

struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Vec splat(float x) { return Vec{x, x, x, x, x, x, x, x}; }
INLINE Vec load(const float* from) { return read<Vec>(from); }
INLINE void store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }
INLINE Vec to_float(Ints x) { return __builtin_convertvector(x, Vec); }

#ifdef __AVX2__
#include "isa_avx2.h"
#else
#include "isa_portable.h"
#endif

INLINE Vec abs(Vec x) { return (Vec)((Ints)x & 0x7fffffff); }
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }  // b, if either is NaN
INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

// To the nearest integer, for |x| below 2^22.
INLINE Vec round(Vec x) { return x + 12582912.0f - 12582912.0f; }

// Exactly 0 below -87 and exactly 1 at 0; NaN stays NaN.
INLINE Vec exp(Vec x) {
  Vec clamped = min(splat(88), max(splat(-87), x));
  Vec n = round(clamped * 1.44269504f);
  Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));  // ln 2, in two parts
  Vec series = splat(1.0f / 720);
  UNROLL for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = fma(series, r, splat(term));
  Vec power = (Vec)((__builtin_convertvector(n, Ints) + 127) << 23);
  return x < -87 ? Vec{} : series * power;
}

INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }
INLINE Vec silu(Vec x) { return x * sigmoid(x); }

// The first n lanes, for the ragged end of a row.
INLINE Vec load(const float* from, long n, float fill = 0) {
  if (n >= LANES) return load(from);
  Vec x = splat(fill);
  for (long i = 0; i < n; i++) x[i] = from[i];
  return x;
}

INLINE void store(float* to, Vec x, long n) {
  if (n >= LANES) return store(to, x);
  for (long i = 0; i < n; i++) to[i] = x[i];
}

INLINE float sum_of_squares(const float* x, long n) {
  Vec total = {};
  for (long i = 0; i < n; i += LANES) total = fma(load(x + i, n - i), load(x + i, n - i), total);
  return sum(total);
}

// out = rms(x) * weight
INLINE void rms_norm(float* out, const float* x, const float* weight, long n, float eps) {
  float scale = 1 / __builtin_sqrtf(sum_of_squares(x, n) / n + eps);
  for (long i = 0; i < n; i += LANES) store(out + i, load(x + i, n - i) * scale * load(weight + i, n - i), n - i);
}

// sums[m] += the sum over k < depth of x[m][first + k] * w[k][0..TILE): the inner loop of every float product.
template <int M, class W>
INLINE void accumulate(Vec (&sums)[M][2], const W* w, const float* const* x, long first, long depth) {
  for (long k = first; k < first + depth; k++, w += TILE) {
    if (M <= 2) __builtin_prefetch(w + 2048 / sizeof(W));
    Vec low = load(w), high = load(w + LANES);
    UNROLL for (int m = 0; m < M; m++) {
      Vec input = splat(x[m][k]);
      sums[m][0] = fma(input, low, sums[m][0]);
      sums[m][1] = fma(input, high, sums[m][1]);
    }
  }
}

// Cuts `count` rows into runs of at most Most, and calls body(first, length) with the length as a constant.
template <int Most, class Body>
INLINE void in_runs(long count, const Body& body, long first = 0) {
  for (; first + Most <= count; first += Most) body(first, std::integral_constant<int, Most>{});
  if constexpr (Most > 1) {
    if (first < count) in_runs<Most - 1>(count, body, first);
  }
}
