// The ops that treat each token alone: one block a row. Define: ROUNDS.
#include "drafts.cuh"
#include "norm.cuh"
#include "operands.cuh"

constexpr int THREADS = ROW_THREADS;

DEVICE float4 scaled(Four x, float scale) {
    const float2 a = unpack2(x.x), b = unpack2(x.y);
    return {scale * a.x, scale * a.y, scale * b.x, scale * b.y};
}

KERNEL(THREADS)
embed(float4* out, int width, const Four* table, int stride, int first, int count, float scale, Batch batch) {
    const int given = batch.tokens[blockIdx.x], row = batch.rows[blockIdx.x];
    const i64 index = known_token(given, batch.last_tokens, batch.row_count, row) - first;
    const bool is_held = 0 <= index && index < count;
    out += (i64)blockIdx.x * width / 4, table += index * stride / 4;
    FOR_PIECES(round, ROUNDS, i, width) out[i] = is_held ? scaled(table[i], scale) : float4{};
}

KERNEL(THREADS) add_norm(Four* out, int width, AddNorm norm) {
    const i64 row = (i64)blockIdx.x * width / 4;
    norm.each_piece<ROUNDS>(blockIdx.x, width, [&](int i, float4 sum, Four normed) {
        if (norm.update) norm.residual[row + i] = sum;
        out[row + i] = normed;
    });
}

KERNEL(THREADS) gather(void* out, int width, bool is_fp32, const Four* x, const int* index) {
    const i64 from = (i64)index[blockIdx.x] * width / 4, to = (i64)blockIdx.x * width / 4;
    if (from < 0) return;
    FOR_PIECES(round, ROUNDS, i, width) {
        const Four piece = x[from + i];
        if (is_fp32) static_cast<float4*>(out)[to + i] = scaled(piece, 1);
        else static_cast<Four*>(out)[to + i] = piece;
    }
}

KERNEL(THREADS) scatter(Four* out, int width, const Four* x, const int* index) {
    const i64 from = (i64)blockIdx.x * width / 4, to = (i64)index[blockIdx.x] * width / 4;
    if (to < 0) return;
    FOR_PIECES(round, ROUNDS, i, width) out[to + i] = x[from + i];
}
