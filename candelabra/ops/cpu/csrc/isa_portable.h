// The inner loops for any little-endian processor, left to the compiler to vectorise.
#pragma once

using Shorts = uint16_t __attribute__((vector_size(16)));

constexpr int FLOAT_ROWS = 6, INTEGER_ROWS = 2;  // inputs whose sums fit the registers
constexpr int UNPACKED_ROWS = 0;  // the same for codes that were unpacked ahead, or 0 where that does not pay
constexpr bool SHORT_SUMS = true;  // with narrow codes, a lane sums in two halves of 16 bits, which wrap around
constexpr int WIDE_CENTRE = 0;  // what `multiply_add` takes a wide code of 0 for

INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
INLINE Ints widen(const uint16_t* from) { return __builtin_convertvector(read<Shorts>(from), Ints); }
INLINE Vec load(const BFloat* from) { return (Vec)(widen(&from->bits) << 16); }
INLINE Ints widen(const uint8_t* from) { return __builtin_convertvector(read<Bytes>(from), Ints); }
INLINE Ints widen(const int8_t* from) { return widen((const uint8_t*)from) << 24 >> 24; }

INLINE Vec from_half(Ints bits) {
  Ints size = bits & 0x7fff;
  Ints subnormal = (size - 0x400) >> 31, special = (0x7bff - size) >> 31;  // masks
  Ints value = (subnormal & (Ints)(to_float(size) * 0x1p-24f)) | (~subnormal & ((size << 13) + (112 << 23)));
  return (Vec)(value | (special & 0x7f800000) | (bits & 0x8000) << 16);
}

INLINE Vec load(const Half* from) { return from_half(widen(&from->bits)); }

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

// Stores eight whole numbers as bytes. The even ones may come first, to meet a word's low nibbles.
template <bool EvenFirst>
INLINE void store_inputs(int8_t* to, Vec x) {
  Ints whole = __builtin_convertvector(x, Ints);
  for (int i = 0; i < LANES; i++) to[EvenFirst ? i / 2 + i % 2 * 4 : i] = whole[i];
}

// Each byte, which is below 16, becomes that entry of the table.
INLINE Words look_up(const uint8_t* table, Words indices) {
  uint8_t bytes[sizeof indices];
  std::memcpy(bytes, &indices, sizeof bytes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return read<Words>(bytes);
}

using Sums = Ints;  // of `multiply_add`

INLINE Ints broadcast(const void* from) { return read<int32_t>(from) + Ints{}; }

using Pairs = uint16_t __attribute__((vector_size(4 * LANES)));
using SignedPairs = int16_t __attribute__((vector_size(4 * LANES)));

INLINE Pairs even_bytes(Pairs x) { return (Pairs)((SignedPairs)(x << 8) >> 8); }
INLINE Pairs odd_bytes(Pairs x) { return (Pairs)((SignedPairs)x >> 8); }
INLINE Ints add_pairs(Pairs x) { return ((Ints)((Words)x << 16) >> 16) + ((Ints)x >> 16); }

// A lane is one output: its four codes times the same four inputs. Nothing is summed across lanes.
template <bool Wide>
INLINE Ints multiply_add(Ints sums, Words codes, const int8_t* x) {
  const Pairs w = (Pairs)codes, inputs = (Pairs)broadcast(x);
  const Pairs products = even_bytes(w) * even_bytes(inputs) + odd_bytes(w) * odd_bytes(inputs);
  return Wide ? sums + add_pairs(products) : (Ints)((Pairs)sums + products);
}

// The sums of `multiply_add`, as one number in each lane.
template <bool Wide>
INLINE Ints lane_sums(Ints sums) { return Wide ? sums : add_pairs((Pairs)sums); }
