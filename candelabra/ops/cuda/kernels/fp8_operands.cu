// The two operands of a product on fp8 tensor cores: row-major bytes, and scales [columns / 128][rows].
#include "weights.cuh"

constexpr int BLOCK = 128;
constexpr float FP8_MOST = 448;

// The grid is (tokens, width / 1024). A thread takes 8 activations, so half a warp shares a scale.
KERNEL(128) fp8_tokens(uint2* out, float* scales, const act* x, int width) {
    wait_for_inputs();
    const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
    const i64 at = (i64)blockIdx.x * width + column;
    float y[8] = {};
    if (column < width) load8(y, x + at);
    // Compared as integers, a NaN is the largest. So it reaches the scale, and from there the outputs.
    u32 largest = __float_as_uint(1e-20f);
    UNROLL for (const float value : y) largest = max(largest, __float_as_uint(fabsf(value)));
    const float scale = __uint_as_float(warp_max<BLOCK / 8>(largest)) / FP8_MOST, inverse = 1 / scale;
    if (column >= width) return;
    u32 pairs[4];
    UNROLL for (int i = 0; i < 4; i++)
        pairs[i] = to_fp8(pack2(round_to_fp8(y[2 * i] * inverse), round_to_fp8(y[2 * i + 1] * inverse)));
    out[at / 8] = {__byte_perm(pairs[0], pairs[1], 0x6420), __byte_perm(pairs[2], pairs[3], 0x6420)};
    if (column % BLOCK == 0) scales[column / BLOCK * gridDim.x + blockIdx.x] = scale;
}

// The grid is (tiles, chunks / 4): a warp takes one chunk of one tile. A lane's bytes alternate between its
// two rows.
KERNEL(128) fp8_weights(uint2* out, float* scales, Matrix matrix, int first_tile) {
    wait_for_inputs();
    using Form = Fp8<64>;
    const int tile = first_tile + blockIdx.x, chunk = 4 * blockIdx.y + warp_id();
    const int lane = lane_id(), g = lane / 4, t = lane % 4;
    if (chunk >= matrix.chunks) return;
    const uint4* codes = matrix.codes_of<Form>(tile) + chunk * CHUNK_UNITS<Form> + lane;
    const uint4 halves[] = {load16_once(codes), load16_once(codes + 32)};
    UNROLL for (int i = 0; i < 4; i++) {
        const int r = i / 2, h = i % 2, own = r ? 0x7531 : 0x6420;
        const i64 row = blockIdx.x * TILE + g + 8 * r;
        const uint4 both = halves[h];
        out[(row * matrix.chunks + chunk) * 8 + 4 * h + t] = {__byte_perm(both.x, both.y, own),
                                                              __byte_perm(both.z, both.w, own)};
    }
    if (chunk % 2 || lane >= TILE) return;
    const float2 pair = unpack_fp16(matrix.scales[8 * (tile * matrix.blocks + chunk / 2) + lane % 8]);
    const float scale = (lane < 8 ? pair.x : pair.y) * matrix.gain_of(tile).own;
    scales[(chunk / 2 * gridDim.x + blockIdx.x) * TILE + lane] = scale;
}
