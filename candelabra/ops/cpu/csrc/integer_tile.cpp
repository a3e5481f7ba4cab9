// A tile of integer weights times int8 inputs: the codes' share in integers, then the offsets' share in floats.
//
// Inputs are taken a few at a time, as many as the registers hold sums for, and each such pass reads the whole
// tile. Every pass does the same arithmetic for an input, so an input's result does not depend on the others.
#include "codes.h"
#include "inputs.h"

namespace {

constexpr int FEW_ROWS = std::min(4, INTEGER_ROWS);  // there is a kernel for each number of inputs up to this
constexpr long UNPACK_FROM = 12;  // inputs that repay writing a tile's codes out as bytes

struct Pass {
  Tile tile;
  InputLayout layout;
  const Input* inputs;
  Vec (*out)[SIDES];
  // The next tile is fetched at an even pace over all the passes, so that memory works while they compute.
  const char* ahead;
  long ahead_stride;  // bytes for each step
};

// dots[m] += factors * the sum of (code - centre) * x[m] over the Step columns from k on.
template <int Step, int M, bool Weighted, class Codes>
INLINE void dot_step(Ints (&dots)[M][SIDES], const Ints (&factors)[SIDES], const Codes& codes,
                     const int8_t* const (&x)[M], long k, long start) {
  constexpr int CENTRE = centre_of(Codes::KIND);
  constexpr int NIBBLES = SHORT_SUMS && CENTRE == 128 ? 2 : 1;  // products of whole bytes overflow short sums
  UNROLL for (int nibble = 0; nibble < NIBBLES; nibble++) {
    Ints sums[M][SIDES];
    UNROLL for (int m = 0; m < M; m++) {
      UNROLL for (int h = 0; h < SIDES; h++) sums[m][h] = nibble == NIBBLES - 1 ? broadcast(x[m] + start) : Ints{};
    }
    UNROLL for (int q = 0; q < Step / 4; q++) {
      Words quads[SIDES];
      UNROLL for (int h = 0; h < SIDES; h++) {
        quads[h] = codes.template quad<Step>(k, q, h);
        if (NIBBLES == 2) quads[h] = quads[h] >> 4 * nibble & 0x0f0f0f0f;
        if (SIGNED_CODES && CENTRE == 128) quads[h] ^= 0x80808080;
      }
      UNROLL for (int m = 0; m < M; m++) {
        UNROLL for (int h = 0; h < SIDES; h++) sums[m][h] = multiply_add(sums[m][h], quads[h], x[m] + k + 4 * q);
      }
    }
    constexpr bool SHORT = Weighted && Step * CENTRE * 127 < 1 << 15;
    UNROLL for (int h = 0; h < SIDES; h++) {
      UNROLL for (int m = 0; m < M; m++) dots[m][h] = add_weighted<SHORT>(dots[m][h], sums[m][h], factors[h] << 4 * nibble);
    }
  }
}

template <int Step, int M, bool Subscales, class Codes>
__attribute__((noinline)) void multiply_codes(const Pass& pass, const Codes codes) {
  constexpr Kind K = Codes::KIND;
  constexpr int LINES = (Step * TILE * (bits_of(K) + 1) / 8 + 63) / 64;  // of a step, with its scales
  const Part& part = *pass.tile.part;
  const char *scales = pass.tile.data + part.scales, *subscales = pass.tile.data + part.subscales, *ahead = pass.ahead;
  const long columns = part.columns, block_size = part.block, span = pass.layout.span, ahead_stride = pass.ahead_stride;
  const int8_t* x[M];
  UNROLL for (int m = 0; m < M; m++) x[m] = (const int8_t*)pass.inputs[m];

  Vec totals[M][SIDES] = {};
  for (long k = 0, block = 0, start = pass.layout.starts, scale = pass.layout.scales; k < columns; block++) {
    Vec sums[M][SIDES] = {};
    for (const long block_end = k + block_size; k < block_end; scale += 4) {
      Ints dots[M][SIDES] = {};
      UNROLL for (int i = 0; i < (Subscales ? 32 / Step : 1); i++) {
        if (i && span == Step) break;
        UNROLL for (int line = 0; line < LINES; line++) __builtin_prefetch(ahead + 64 * line, 0, 2);
        Ints factors[SIDES];
        UNROLL for (int h = 0; h < SIDES; h++) factors[h] = Subscales ? widen(entry<int8_t>(subscales, 0, h)) : Ints{} + 1;
        dot_step<Step, M, Subscales>(dots, factors, codes, x, k, start);
        k += Step, start += 4, subscales += TILE, ahead += ahead_stride;
      }
      UNROLL for (int m = 0; m < M; m++) {
        Vec factor = splat(read<float>(x[m] + scale));
        UNROLL for (int h = 0; h < SIDES; h++) sums[m][h] = fma(to_float(dots[m][h]), factor, sums[m][h]);
      }
    }
    UNROLL for (int h = 0; h < SIDES; h++) {
      Vec factor = block_scale<K>(scales, block, h);
      UNROLL for (int m = 0; m < M; m++) totals[m][h] = fma(sums[m][h], factor, totals[m][h]);
    }
  }
  std::memcpy(pass.out, totals, sizeof totals);
}

template <int Step, Kind K>
UnpackedCodes<K> unpack(const PackedCodes<K> codes, long columns) {
  static thread_local Scratch<Words> scratch;
  Words *const bytes = scratch(columns / 4 * SIDES), *to = bytes;
  for (long k = 0; k < columns; k += Step) {
    Words quads[Step / 4 * SIDES];
    UNROLL for (int i = 0; i < Step / 4 * SIDES; i++) quads[i] = codes.template quad<Step>(k, i / SIDES, i % SIDES);
    UNROLL for (Words quad : quads) *to++ = quad;
  }
  return {(const char*)bytes};
}

template <Kind K, int Step, bool Subscales>
void multiply_in_passes(Tile tile, Tile next, const Input* inputs, long count, TileResult& out) {
  const long columns = tile.part->columns;
  const PackedCodes<K> codes(tile);
  const long pace = ceil_div(next.part->tile_bytes * Step * 256, columns * count);  // 256ths of a byte
  Pass pass{tile, InputLayout(*tile.part), inputs, out, next.data, 0};
  auto run = [&](auto rows, auto from) {
    pass.ahead_stride = ceil_div(pace * rows, 256);
    multiply_codes<Step, rows, Subscales>(pass, from);
    pass.inputs += rows, pass.out += rows, pass.ahead += pace * rows * (columns / Step) / 256, count -= rows;
  };
  if constexpr (UNPACKED_ROWS > 0 && K != INT8) {
    if (count >= UNPACK_FROM) {
      const auto unpacked = unpack<Step>(codes, columns);
      while (count >= UNPACKED_ROWS) run(std::integral_constant<int, UNPACKED_ROWS>{}, unpacked);
    }
  }
  while (count >= INTEGER_ROWS) run(std::integral_constant<int, INTEGER_ROWS>{}, codes);
  in_runs<FEW_ROWS>(count, [&](long, auto rows) { run(rows, codes); });
}

// out += each group's offset times the sum of its inputs: a small product of floats.
template <Kind K>
void add_offsets(Tile tile, const Input* inputs, long count, TileResult& out) {
  static thread_local Scratch<float> scratch;
  const long groups = tile.part->columns / tile.part->group, first_sum = InputLayout(*tile.part).sums / 4;
  float* offsets = scratch(groups * TILE);
  for_each_group<K>(tile, [&](long group, int h, Vec, Vec offset) { store(offsets + group * TILE + h * LANES, offset); });
  in_runs<FLOAT_ROWS>(count, [&](long first, auto n) {
    Vec sums[n][SIDES];
    std::memcpy(sums, out + first, sizeof sums);
    accumulate<n>(sums, offsets, offsets, (const float* const*)inputs + first, first_sum, groups);
    std::memcpy(out + first, sums, sizeof sums);
  });
}

template <Kind K, int Step>
auto kernel_for(const Part& part) {
  if constexpr (K != INT8 && K != FP4) {
    if (part.subscales) return multiply_in_passes<K, Step, true>;
  }
  return multiply_in_passes<K, Step, false>;
}

}  // namespace

void multiply_integer_tile(Tile tile, Tile next, const Input* inputs, long count, TileResult& out) {
  const Part& part = *tile.part;
  with_kind(part.kind, [&](auto kind) {
    auto kernel = kernel_for<kind, 16>(part);
    if constexpr (kind != INT6) kernel = part.step() == 32 ? kernel_for<kind, 32>(part) : kernel;
    kernel(tile, next, inputs, count, out);
    if constexpr (kind == INT4 || kind == INT5 || kind == INT8) {
      if (part.has_offsets()) add_offsets<kind>(tile, inputs, count, out);
    }
  });
}
