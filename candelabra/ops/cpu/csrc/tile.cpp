#include "tile.h"

namespace {

constexpr long AHEAD = 4096;  // bytes between the weights that are read and those that are fetched

template <int Bits, int Block>
void quantize(const Part& part, const float* x, char* room) {
  auto scales = (float*)(room + part.columns), sums = scales + part.columns / Block;
  for (long k = 0; k < part.columns;) {
    Vec total = {};
    for (long end = k + part.group; k < end; k += Block) {
      Vec size = {}, whole_sum = {};
      UNROLL for (int i = 0; i < Block; i += LANES) size = max(size, abs(load(x + k + i)));
      float scale = largest(size) / 127, inverse = scale > 1e-30f ? 1 / scale : 0;
      UNROLL for (int i = 0; i < Block; i += LANES) {
        Vec whole = round(load(x + k + i) * inverse);
        store_inputs<Bits>((int8_t*)room + k + i, whole);
        whole_sum += whole;
      }
      *scales++ = scale;
      total = fma(whole_sum, splat(scale), total);  // a NaN input reaches every output through this sum
    }
    *sums++ = sum(total);
  }
}

template <Kind K, int Block, int M>
__attribute__((noinline)) void integer_tile(const Part& part, long tile, const Input* inputs, Vec (*out)[SIDES]) {
  constexpr int BLOCK_WORDS = Block * bits_of(K) / 32 * TILE;
  const long groups = part.columns / part.group, blocks = part.columns / Block, per_group = part.group / Block;
  auto words = (const int32_t*)part.codes + tile * blocks * BLOCK_WORDS;
  auto scales = (const std::conditional_t<K == FP4, E4M3, Half>*)part.scales;
  const int8_t* x[M];
  UNROLL for (int m = 0; m < M; m++) x[m] = (const int8_t*)inputs[m];
  auto factor = [&, columns = part.columns](int m, long i) { return splat(read<float>(x[m] + columns + 4 * i)); };

  Vec totals[M][SIDES] = {};
  for (long group = 0, block = 0; group < groups; group++) {
    Vec sums[M][SIDES] = {};
    for (long end = block + per_group; block < end; block++, words += BLOCK_WORDS) {
      UNROLL for (int line = 0; line < BLOCK_WORDS; line += 16) __builtin_prefetch(words + AHEAD / 4 + line);
      Ints dots[M][SIDES];
      dot_block<K, Block, M>(dots, words, x, block * Block);
      UNROLL for (int m = 0; m < M; m++) {
        UNROLL for (int h = 0; h < SIDES; h++) sums[m][h] = fma(to_float(dots[m][h]), factor(m, block), sums[m][h]);
      }
    }
    UNROLL for (int h = 0; h < SIDES; h++) {
      long at = (tile * groups + group) * TILE + h * LANES;
      __builtin_prefetch(scales + at + 8 * TILE);
      Vec scale = load(scales + at) * (K == FP4 ? E4M3_UNIT / 2 : 1), offset = splat(-FP4_ZERO);
      if (K != FP4) {
        Vec zero = part.zeros ? load(part.zeros + at) : splat(1 << (bits_of(K) - 1));
        offset = (K == INT8 ? 128.0f - INT8_ZERO : 0.0f) - zero;
      }
      UNROLL for (int m = 0; m < M; m++) {
        totals[m][h] = fma(fma(offset, factor(m, blocks + group), sums[m][h]), scale, totals[m][h]);
      }
    }
  }
  std::memcpy(out, totals, sizeof totals);
}

template <Kind K, int Block>
void integer_tiles(const Part& part, long tile, const Input* inputs, long count, TileResult& out) {
  in_runs<INTEGER_ROWS>(count, [&](long m, auto n) { integer_tile<K, Block, n>(part, tile, inputs + m, out + m); });
}

template <class W>
void float_tiles(const Part& part, long tile, const Input* inputs, long count, TileResult& out) {
  auto w = (const W*)part.codes + tile * part.columns * TILE;
  in_runs<FLOAT_ROWS>(count, [&](long first, auto n) {
    Vec sums[n][SIDES] = {};
    accumulate<n>(sums, w, w + AHEAD / sizeof(W), (const float* const*)inputs + first, 0, part.columns);
    std::memcpy(out + first, sums, sizeof sums);
  });
}

// Sums start afresh every 16 columns, whatever the group, so that the processor can overlap several.
void fp8_tiles(const Part& part, long tile, const Input* inputs, long count, TileResult& out) {
  auto w = (const E4M3*)part.codes + tile * part.columns * TILE;
  in_runs<FLOAT_ROWS>(count, [&](long first, auto n) {
    auto scales = (const Half*)part.scales + tile * (part.columns / part.group) * TILE;
    Vec totals[n][SIDES] = {};
    for (long k = 0; k < part.columns; scales += TILE) {
      for (long end = k + part.group; k < end; k += 16) {
        Vec sums[n][SIDES] = {};
        accumulate<n>(sums, w + k * TILE, w + k * TILE + AHEAD, (const float* const*)inputs + first, k, 16);
        UNROLL for (int h = 0; h < SIDES; h++) {
          Vec scale = load(scales + h * LANES) * E4M3_UNIT;
          UNROLL for (int m = 0; m < n.value; m++) totals[m][h] = fma(sums[m][h], scale, totals[m][h]);
        }
      }
    }
    std::memcpy(out + first, totals, sizeof totals);
  });
}

}  // namespace

long input_bytes(const Part& part) {
  if (!part.integer()) return part.perm ? 4 * part.columns : 0;
  return ceil_div(part.columns + 4 * (part.columns / part.block() + part.columns / part.group), 64) * 64;
}

bool same_input(const Part& a, const Part& b) {
  return a.kind == b.kind && a.columns == b.columns && a.group == b.group && a.perm == b.perm;
}

Input prepare_input(const Part& part, long expert, const float* x, char* room) {
  if (part.perm) {
    static thread_local Scratch<float> scratch;
    float* permuted = part.integer() ? scratch(part.columns) : (float*)room;
    const int32_t* perm = part.perm + expert * part.columns;
    for (long k = 0; k < part.columns; k++) permuted[k] = perm[k] < 0 ? 0 : x[perm[k]];
    x = permuted;
  }
  if (!part.integer()) return x;
  bool wide = part.block() == 32;
  if (part.kind != INT8) (wide ? quantize<4, 32> : quantize<4, 16>)(part, x, room);
  if (part.kind == INT8) (wide ? quantize<8, 32> : quantize<8, 16>)(part, x, room);
  return room;
}

void multiply_tile(const Part& part, long expert, long tile, const Input* inputs, long count, TileResult& out) {
  bool wide = part.block() == 32;
  auto kernel = part.kind == INT4   ? (wide ? integer_tiles<INT4, 32> : integer_tiles<INT4, 16>)
                : part.kind == INT8 ? (wide ? integer_tiles<INT8, 32> : integer_tiles<INT8, 16>)
                : part.kind == FP4  ? integer_tiles<FP4, 16>
                : part.kind == FP8  ? fp8_tiles
                : part.kind == BF16 ? float_tiles<BFloat>
                : part.kind == FP16 ? float_tiles<Half>
                                    : float_tiles<float>;
  tile += expert * part.tiles();
  kernel(part, tile, inputs, count, out);
  for (long m = 0; (part.gain || part.bias) && m < count; m++) {
    for (int h = 0; h < SIDES; h++) {
      if (part.gain) out[m][h] *= load(part.gain + tile * TILE + h * LANES);
      if (part.bias) out[m][h] += load(part.bias + tile * TILE + h * LANES);
    }
  }
}
