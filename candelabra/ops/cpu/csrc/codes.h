// What the integer kinds of a tile stand for: weight = (code - centre) * scale + offset.
//
// A code is an unsigned byte, which is what the processors' dot products take. An offset comes from a zero point
// or a minimum.
#pragma once

#include "tile.h"

// An fp4 code is twice the value, which is a whole number, plus the centre.
constexpr int centre_of(long kind) { return kind == INT4 ? 8 : kind == INT5 ? 16 : kind == INT6 ? 32 : kind == FP4 ? 12 : 128; }
constexpr int bits_of(long kind) { return kind == INT5 ? 5 : kind == INT6 ? 6 : kind == INT8 ? 8 : 4; }

// Calls body(kind), with an integer kind as a constant.
template <class Body>
INLINE void with_kind(long kind, const Body& body) {
  if (kind == INT4) body(std::integral_constant<Kind, INT4>{});
  if (kind == INT5) body(std::integral_constant<Kind, INT5>{});
  if (kind == INT6) body(std::integral_constant<Kind, INT6>{});
  if (kind == INT8) body(std::integral_constant<Kind, INT8>{});
  if (kind == FP4) body(std::integral_constant<Kind, FP4>{});
  if (kind == LEVELS) body(std::integral_constant<Kind, LEVELS>{});
}

// A tile's codes, four columns to a lane. Such a quad is a word of int8 codes. Of eight narrower ones, the first
// quad is the even columns, from a word's low nibbles, and the second is the odd ones. Each byte of a word of high
// bits belongs to the same byte of several quads in turn (packing.cpp).
template <Kind K>
struct PackedCodes {
  static constexpr Kind KIND = K;
  static constexpr int HIGH = K == INT5 ? 1 : K == INT6 ? 2 : 0;  // bits
  const char *words, *high_bits;
  const uint8_t* levels;

  explicit PackedCodes(Tile tile) : words(tile.data), high_bits(words + tile.part->high_bits), levels(tile.part->levels) {}

  // Quad q of the Step columns from `first` on, for side h.
  template <int Step>
  INLINE Words quad(unsigned long first, int q, int h) const {
    if (K == INT8) return read<Words>(entry<uint32_t>(words + first * TILE, q, h));
    Words codes = read<Words>(entry<uint32_t>(words + first * TILE / 2, q / 2, h)) >> q % 2 * 4 & 0x0f0f0f0f;
    if constexpr (HIGH > 0) {
      Words high = read<Words>(entry<uint32_t>(high_bits, first * HIGH / 32, h));
      if (Step * HIGH < 32) high >>= first % 32 / 4;
      high = q * HIGH < 4 ? high << (4 - q * HIGH) : high >> (q * HIGH - 4);
      codes |= high & (HIGH == 1 ? 0x10101010 : 0x30303030);
    }
    return K == FP4 || K == LEVELS ? look_up(levels, codes) : codes;
  }
};

// The same quads, written out one after another.
template <Kind K>
struct UnpackedCodes {
  static constexpr Kind KIND = K;
  const char* bytes;

  template <int Step>
  INLINE Words quad(unsigned long first, int q, int h) const {
    return read<Words>(entry<uint32_t>(bytes + first * TILE, q, h));
  }
};

template <Kind K>
INLINE Vec block_scale(const char* scales, long block, int h) {
  if (K == FP4) return load(entry<E4M3>(scales, block, h)) * (E4M3_UNIT / 2);
  return load(entry<Half>(scales, block, h));
}

// Calls body(group, h, scale, offset) for each group of a tile in turn.
template <Kind K, class Body>
INLINE void for_each_group(Tile tile, const Body& body) {
  const Part part = *tile.part;
  const char* at = tile.data;
  const float centre = centre_of(K);
  for (long block = 0, group = 0, k = 0; k < part.columns; block++) {
    Vec scales[SIDES], minimums[SIDES] = {};
    UNROLL for (int h = 0; h < SIDES; h++) {
      scales[h] = block_scale<K>(at + part.scales, block, h);
      if (part.minimums) minimums[h] = load(entry<Half>(at + part.minimums, block, h));
    }
    for (long end = k + part.block; k < end; k += part.group, group++) {
      UNROLL for (int h = 0; h < SIDES; h++) {
        Vec scale = scales[h], minimum = minimums[h], offset = {};
        if (part.subscales) scale *= to_float(widen(entry<int8_t>(at + part.subscales, group, h)));
        if (part.subminimums) minimum *= load(entry<uint8_t>(at + part.subminimums, group, h));
        if (part.minimums) offset = fma(scale, splat(centre), -minimum);
        if (part.zeros) offset = scale * (centre - load(entry<uint8_t>(at + part.zeros, group, h)));
        body(group, h, scale, offset);
      }
    }
  }
}
