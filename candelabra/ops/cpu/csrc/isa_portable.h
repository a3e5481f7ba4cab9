// The inner loops for any little-endian processor, left to the compiler to vectorise.
#pragma once

using Shorts = uint16_t __attribute__((vector_size(16)));

constexpr int FLOAT_ROWS = 6, INTEGER_ROWS = 4;  // inputs whose sums fit the registers
constexpr int INT8_ZERO = 0;  // what `dot_block` takes an int8 code of 0 for

INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
INLINE Ints widen(const void* from) { return __builtin_convertvector(read<Shorts>(from), Ints); }
INLINE Vec load(const BFloat* from) { return (Vec)(widen(from) << 16); }
INLINE Vec load(const uint8_t* from) { return to_float(__builtin_convertvector(read<Bytes>(from), Ints)); }

INLINE Vec from_half(Ints bits) {
  Ints size = bits & 0x7fff;
  Ints subnormal = (size - 0x400) >> 31, special = (0x7bff - size) >> 31;  // masks
  Ints value = (subnormal & (Ints)(to_float(size) * 0x1p-24f)) | (~subnormal & ((size << 13) + (112 << 23)));
  return (Vec)(value | (special & 0x7f800000) | (bits & 0x8000) << 16);
}

INLINE Vec load(const Half* from) { return from_half(widen(from)); }

INLINE Vec load(const E4M3* from) {
  Ints bits = __builtin_convertvector(read<Bytes>(from), Ints);
  return from_half((bits & 127) << 7 | (bits & 128) << 8);
}

// x is NaN or within the range of fp16.
INLINE void store(Half* to, Vec x) {
  Ints size = (Ints)x & 0x7fffffff;
  Ints normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  Ints subnormal = (Ints)((Vec)size + 0.5f) & 0x7ff;  // next to 0.5, floats are 2^-24 apart
  Ints bits = size > 0x7f800000 ? Ints{} + 0x7e00 : size < (113 << 23) ? subnormal : normal;
  Shorts halves = __builtin_convertvector(bits | ((Ints)x >> 16 & 0x8000), Shorts);
  std::memcpy(to, &halves, sizeof halves);
}

INLINE float sum(Vec x) { return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7])); }

INLINE float largest(Vec x) {
  float most = x[0];
  for (int i = 1; i < LANES; i++) most = x[i] > most ? x[i] : most;
  return most;
}

INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3] | mask[4] | mask[5] | mask[6] | mask[7]; }

// Stores eight whole numbers as bytes. For int4 weights the even ones come first: those meet a word's low nibbles.
template <int Bits>
INLINE void store_inputs(int8_t* to, Vec x) {
  Ints whole = __builtin_convertvector(x, Ints);
  for (int i = 0; i < LANES; i++) to[Bits == 4 ? i / 2 + i % 2 * 4 : i] = whole[i];
}

// dots[m] = a tile's codes times x[m][first .. first + Block). int4 codes are unsigned, int8 codes signed.
template <Kind K, int Block, int M>
INLINE void dot_block(Ints (&dots)[M][SIDES], const int32_t* words, const int8_t* const* x, long first) {
  constexpr int Bits = bits_of(K);
  int16_t codes[TILE][Block];
  for (int n = 0; n < TILE; n++) {
    for (int k = 0; k < Block; k += 4) {
      auto bytes = (const int8_t*)(words + k * Bits / 32 * TILE + n);
      for (int i = 0; i < 4; i++) codes[n][k + i] = Bits == 4 ? bytes[i] >> k % 8 & 15 : bytes[i];
      for (int i = 0; K == FP4 && i < 4; i++) codes[n][k + i] = FP4_CODES[codes[n][k + i]];
    }
  }
  for (int m = 0; m < M; m++) {
    int16_t inputs[Block];
    for (int k = 0; k < Block; k++) inputs[k] = x[m][first + k];
    for (int n = 0; n < TILE; n++) {
      int32_t dot = 0;
      _Pragma("GCC unroll 1") for (int k = 0; k < Block; k++) dot += codes[n][k] * inputs[k];
      dots[m][n / LANES][n % LANES] = dot;
    }
  }
}
