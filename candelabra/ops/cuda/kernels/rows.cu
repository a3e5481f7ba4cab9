// The ops that treat each token alone: one block a row, 8 elements a thread at a time.
// The define ROUNDS says how many times a block must go round to cover a row.
#include "common.cuh"

constexpr int THREADS = 256;

#define FOR_PIECES(round, i, width) \
    UNROLL for (int round = 0; round < ROUNDS; round++) \
        if (const int i = 8 * (round * THREADS + threadIdx.x); i < width)

KERNEL(THREADS) embed(float* out, int width, const act* table, int stride, int first, int count, float scale,
                      const int* tokens, const int* rows, const int* last_tokens) {
    const int token = tokens[blockIdx.x];
    const i64 index = (token < 0 ? last_tokens[rows[blockIdx.x]] : token) - first;
    FOR_PIECES(round, i, width) {
        float x[8] = {};
        if (0 <= index && index < count) load8(x, table + index * stride + i);
        UNROLL for (int j = 0; j < 8; j++) x[j] *= scale;
        store8(out + (i64)blockIdx.x * width + i, x);
    }
}

// In decode this is all latency, so all loads are issued before any is awaited, and made only once.
KERNEL(THREADS) add_norm(act* out, int width, float* residual, const act* x, float scale, const float* weight,
                         float eps) {
    const i64 row = (i64)blockIdx.x * width;
    float sum[ROUNDS][8], gain[ROUNDS][8], squares = 0;
    uint4 packed[ROUNDS] = {};
    FOR_PIECES(round, i, width) {
        load8(sum[round], residual + row + i);
        load8(gain[round], weight + i);
        if (x) packed[round] = load16(x + row + i);
    }
    FOR_PIECES(round, i, width) {
        float added[8];
        unpack8(added, packed[round]);
        UNROLL for (int j = 0; j < 8; j++) {
            sum[round][j] += scale * added[j];
            squares += sum[round][j] * sum[round][j];
        }
        if (x) store8(residual + row + i, sum[round]);
    }
    const float inverse = rsqrtf(block_sum<THREADS>(squares) / width + eps);
    FOR_PIECES(round, i, width) {
        UNROLL for (int j = 0; j < 8; j++) sum[round][j] *= inverse * gain[round][j];
        store8(out + row + i, sum[round]);
    }
}

KERNEL(THREADS) gather(act* out, int width, const act* x, const int* index) {
    x += (i64)index[blockIdx.x] * width;
    FOR_PIECES(round, i, width) store16(out + (i64)blockIdx.x * width + i, load16(x + i));
}
