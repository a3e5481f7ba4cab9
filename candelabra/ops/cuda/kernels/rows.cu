// The ops that treat each token alone: one block a row. A thread takes 4 elements at a time, so that a warp's
// accesses to fp32 are contiguous. The define ROUNDS says how often a block may have to go round a row.
#include "drafts.cuh"

constexpr int THREADS = 256;

#define FOR_PIECES(round, i, width) \
    UNROLL for (int round = 0; round < ROUNDS; round++) \
        if (const int i = round * THREADS + threadIdx.x; i < width / 4)

using Four = uint2;  // activations

DEVICE float4 scaled(Four x, float scale) {
    const float2 a = unpack2(x.x), b = unpack2(x.y);
    return {scale * a.x, scale * a.y, scale * b.x, scale * b.y};
}

KERNEL(THREADS) embed(float4* out, int width, const Four* table, int stride, int first, int count,
                      float scale, const int* tokens, const int* rows, const int* last_tokens,
                      int table_rows) {
    const i64 index = known_token(tokens[blockIdx.x], last_tokens, table_rows, rows[blockIdx.x]) - first;
    const bool is_held = 0 <= index && index < count;
    out += (i64)blockIdx.x * width / 4, table += index * stride / 4;
    FOR_PIECES(round, i, width) out[i] = is_held ? scaled(table[i], scale) : float4{};
}

// In decode this is all latency, so all loads are issued before any is awaited, and made only once.
KERNEL(THREADS) add_norm(Four* out, int width, float4* residual, const Four* x, float scale,
                         const float4* weight, float eps) {
    const i64 row = (i64)blockIdx.x * width / 4;
    float4 sum[ROUNDS], gain[ROUNDS];
    Four added[ROUNDS] = {};
    float squares = 0;
    FOR_PIECES(round, i, width) {
        sum[round] = residual[row + i], gain[round] = weight[i];
        if (x) added[round] = x[row + i];
    }
    FOR_PIECES(round, i, width) {
        float4& y = sum[round];
        y += scaled(added[round], scale);
        squares += y.x * y.x + y.y * y.y + y.z * y.z + y.w * y.w;
        if (x) residual[row + i] = y;
    }
    const float inverse = rsqrtf(block_sum<THREADS>(squares) / width + eps);
    FOR_PIECES(round, i, width) {
        const float4 y = sum[round], g = gain[round];
        out[row + i] = {pack2(y.x * inverse * g.x, y.y * inverse * g.y),
                        pack2(y.z * inverse * g.z, y.w * inverse * g.w)};
    }
}

KERNEL(THREADS) gather(void* out, int width, int is_fp32, const Four* x, const int* index) {
    const i64 from = (i64)index[blockIdx.x] * width / 4, to = (i64)blockIdx.x * width / 4;
    if (from < 0) return;
    FOR_PIECES(round, i, width) {
        const Four piece = x[from + i];
        if (is_fp32) static_cast<float4*>(out)[to + i] = scaled(piece, 1);
        else static_cast<Four*>(out)[to + i] = piece;
    }
}

KERNEL(THREADS) scatter(const Four* x, int width, Four* out, const int* index) {
    const i64 from = (i64)blockIdx.x * width / 4, to = (i64)index[blockIdx.x] * width / 4;
    if (to < 0) return;
    FOR_PIECES(round, i, width) out[to + i] = x[from + i];
}
