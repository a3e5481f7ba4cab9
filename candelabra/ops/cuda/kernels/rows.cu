// The ops that treat each token alone: one block a row. Define: ROUNDS.
#include "drafts.cuh"
#include "norm.cuh"

constexpr int THREADS = ROW_THREADS;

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
    FOR_PIECES(round, ROUNDS, i, width) out[i] = is_held ? scaled(table[i], scale) : float4{};
}

KERNEL(THREADS) add_norm(Four* out, int width, NORM_PARAMETERS(norm)) {
    const i64 row = (i64)blockIdx.x * width / 4;
    NORM(norm).each_piece<ROUNDS>(blockIdx.x, width, [&](int i, float4 sum, Four normed) {
        if (norm_update) norm_residual[row + i] = sum;
        out[row + i] = normed;
    });
}

KERNEL(THREADS) gather(void* out, int width, int is_fp32, const Four* x, const int* index) {
    const i64 from = (i64)index[blockIdx.x] * width / 4, to = (i64)blockIdx.x * width / 4;
    if (from < 0) return;
    FOR_PIECES(round, ROUNDS, i, width) {
        const Four piece = x[from + i];
        if (is_fp32) static_cast<float4*>(out)[to + i] = scaled(piece, 1);
        else static_cast<Four*>(out)[to + i] = piece;
    }
}

KERNEL(THREADS) scatter(const Four* x, int width, Four* out, const int* index) {
    const i64 from = (i64)blockIdx.x * width / 4, to = (i64)index[blockIdx.x] * width / 4;
    if (to < 0) return;
    FOR_PIECES(round, ROUNDS, i, width) out[to + i] = x[from + i];
}
