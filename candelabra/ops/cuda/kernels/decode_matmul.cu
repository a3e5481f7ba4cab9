// Defines: FORM, TOKENS. The grid is (strips, splits of K, groups).
#include "decode_matmul.cuh"

// With three blocks on each multiprocessor, a matrix of 5,120 rows is one wave and has no slow tail.
constexpr bool IS_LEAN = TOKENS == 8 && FORM::IS_SCALED * FORM::SPANS < 4 && __CUDA_ARCH__ >= 800;
constexpr int REGISTERS = IS_LEAN ? 80 : 128;

KERNEL(DECODE_THREADS, IS_LEAN ? 3 : 2)
decode_matmul(Output out, Matrix matrix, const act* x, int tokens, const int* groups, u32 share, int tiles) {
    __shared__ __align__(16) float sums[TOKENS * DECODE_WARPS * TILE];
    const Group<TOKENS> group(groups, blockIdx.z, tokens);
    if (!group.count) return;
    const Place place = place_in_grid();
    multiply_strip<REGISTERS, OneOf<FORM>>(sums, out, matrix, tiles, {x, share}, group, place);
}
