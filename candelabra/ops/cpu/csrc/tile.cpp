#include "tile.h"

namespace {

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

template <int Bits, int Block, int M>
__attribute__((noinline)) void integer_tile(const Part& part, long tile, const Input* inputs, Vec (*out)[2]) {
  constexpr int BLOCK_WORDS = Block * Bits / 32 * TILE;
  const long groups = part.columns / part.group, blocks = part.columns / Block, per_group = part.group / Block;
  auto words = (const int32_t*)part.codes + tile * blocks * BLOCK_WORDS;
  const int8_t* x[M];
  UNROLL for (int m = 0; m < M; m++) x[m] = (const int8_t*)inputs[m];
  auto factor = [&, columns = part.columns](int m, long i) { return splat(read<float>(x[m] + columns + 4 * i)); };

  Vec totals[M][2] = {};
  for (long group = 0, block = 0; group < groups; group++) {
    Vec sums[M][2] = {};
    for (long end = block + per_group; block < end; block++, words += BLOCK_WORDS) {
      UNROLL for (int line = 0; line < BLOCK_WORDS; line += 16) __builtin_prefetch(words + 512 + line);
      Ints dots[M][2];
      dot_block<Bits, Block, M>(dots, words, x, block * Block);
      UNROLL for (int m = 0; m < M; m++) {
        UNROLL for (int h = 0; h < 2; h++) sums[m][h] = fma(to_float(dots[m][h]), factor(m, block), sums[m][h]);
      }
    }
    UNROLL for (int h = 0; h < 2; h++) {
      long at = (tile * groups + group) * TILE + h * LANES;
      __builtin_prefetch(part.scales + at + 8 * TILE);
      Vec scale = load(part.scales + at), zero = part.zeros ? load(part.zeros + at) : splat(1 << (Bits - 1));
      Vec offset = (Bits == 8 ? 128.0f : 0.0f) - zero;
      UNROLL for (int m = 0; m < M; m++) {
        totals[m][h] = fma(fma(offset, factor(m, blocks + group), sums[m][h]), scale, totals[m][h]);
      }
    }
  }
  UNROLL for (int m = 0; m < M; m++) out[m][0] = totals[m][0], out[m][1] = totals[m][1];
}

template <int Bits, int Block>
void integer_tiles(const Part& part, long tile, const Input* inputs, long count, TileResult& out) {
  in_runs<4>(count, [&](long m, auto n) { integer_tile<Bits, Block, n>(part, tile, inputs + m, out + m); });
}

template <class W>
void float_tiles(const Part& part, long tile, const Input* inputs, long count, TileResult& out) {
  auto w = (const W*)part.codes + tile * part.columns * TILE;
  in_runs<6>(count, [&](long first, auto n) {
    Vec sums[n][2] = {};
    accumulate<n>(sums, w, (const float* const*)inputs + first, 0, part.columns);
    UNROLL for (int m = 0; m < n; m++) out[first + m][0] = sums[m][0], out[first + m][1] = sums[m][1];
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
  if (part.kind == INT4) (wide ? quantize<4, 32> : quantize<4, 16>)(part, x, room);
  if (part.kind == INT8) (wide ? quantize<8, 32> : quantize<8, 16>)(part, x, room);
  return room;
}

void multiply_tile(const Part& part, long expert, long tile, const Input* inputs, long count, TileResult& out) {
  bool wide = part.block() == 32;
  auto kernel = part.kind == INT4   ? (wide ? integer_tiles<4, 32> : integer_tiles<4, 16>)
                : part.kind == INT8 ? (wide ? integer_tiles<8, 32> : integer_tiles<8, 16>)
                : part.kind == BF16 ? float_tiles<BFloat>
                : part.kind == FP16 ? float_tiles<Half>
                                    : float_tiles<float>;
  kernel(part, expert * part.tiles() + tile, inputs, count, out);
  for (long m = 0; part.bias && m < count; m++) {
    for (int h = 0; h < 2; h++) out[m][h] += load(part.bias + tile * TILE + h * LANES);
  }
}
