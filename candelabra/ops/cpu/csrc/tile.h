// A packed matrix, and the product of one of its tiles with a few inputs.
//
// A tile is TILE outputs side by side, stored column after column: [tiles][columns][TILE] for floats and
// [tiles][words][TILE] for integer codes. It is read once, front to back, and each vector lane is an output.
// An output's sum runs over the columns in order, so it does not depend on the batch or the threads.
#pragma once

#include "operands.h"
#include "pool.h"
#include "simd.h"

// A Weight of ops/weight.py.
ARGUMENTS(Part, {
  long kind;  // a Kind
  long rows, columns, group;
  const char* codes;      // int8 codes are signed: the field less 128
  const void* scales;     // [tiles][groups][TILE]: Half, or for fp4 E4M3
  const uint8_t* zeros;   // the same, or null
  const int32_t* perm;    // [experts][columns], or null
  const float* bias;      // [tiles][TILE], or null
  const float* gain;      // the same

  bool integer() const { return kind >= INT4; }
  long tiles() const { return ceil_div(rows, TILE); }
  long tile_bytes() const { return columns * TILE * bits_of(Kind(kind)) / 8; }
  long block() const { return group % 32 || kind == FP4 ? 16 : 32; }  // inputs that share one int8 scale
});

// An input in the form that a part wants: permuted, and for integer weights rounded to int8. Then its bytes
// are followed by each block's scale, and by each group's sum, which the zero point multiplies.
using Input = const void*;

long input_bytes(const Part& part);
bool same_input(const Part& a, const Part& b);
Input prepare_input(const Part& part, long expert, const float* x, char* room);

constexpr long MAX_INPUTS = 48;  // for one call of multiply_tile
using TileResult = Vec[MAX_INPUTS][SIDES];

void multiply_tile(const Part& part, long expert, long tile, const Input* inputs, long count, TileResult& out);
