// Packed weights as rows of numbers. Define: FORM. A warp takes one chunk of one tile, so the grid's second
// axis is chunks / 4.
#include "drafts.cuh"
#include "operands.cuh"
#include "weights.cuh"

using Form = FORM;

DEVICE int own_chunk() { return 4 * blockIdx.y + warp_id(); }
DEVICE int own_column(int h) { return own_chunk() * CHUNK + 32 * h + 8 * (lane_id() % 4); }

// weights [h][r] becomes the 8 from `own_column(h)` on, in row g + 8r of the tile.
DEVICE void dequantize(float (&weights)[2][2][8], const Matrix& matrix, int tile) {
    Chunk<Form> packed = {};
    const uint4* codes = matrix.codes_of<Form>(tile) + own_chunk() * CHUNK_UNITS<Form> + lane_id();
    matrix.load(packed, codes, matrix.first_scales(tile), own_chunk());
    const Operands<Form> operands = unpack(packed, matrix.levels);
    float gains[] = {1, 1, 1, 1};
    matrix.gain_of(tile).apply<Form>(gains);

    UNROLL for (int h = 0; h < 2; h++) {
        float2 scales = {1, 1}, minimums = {};
        UNROLL for (int span = 0; span < Form::IS_SCALED * Form::SPANS; span++) {
            if (span != own_span<Form>(h) % Form::SPANS) continue;
            scales = operands.scales[span];
            if constexpr (Form::HAS_MINIMUMS) minimums = operands.minimums[span];
        }
        const u32(&early)[4] = operands.a[2 * h], (&late)[4] = operands.a[2 * h + 1];
        UNROLL for (int r = 0; r < 2; r++) {
            const float scale = (r ? scales.y : scales.x) * gains[2 * r];
            const float minimum = (r ? minimums.y : minimums.x) * gains[2 * r];
            unpack8(weights[h][r], {early[r], early[2 + r], late[r], late[2 + r]});
            UNROLL for (float& value : weights[h][r])
                value = Form::HAS_MINIMUMS ? fmaf(value, scale, -minimum) : value * scale;
        }
    }
}

// Row-major activations, for cuBLAS to multiply in a long prefill. The grid's first axis is tiles.
KERNEL(128) unpack_weights(act* out, Matrix matrix, int first_tile) {
    wait_for_inputs();
    if (own_chunk() >= matrix.chunks) return;
    float weights[2][2][8];
    dequantize(weights, matrix, first_tile + blockIdx.x);
    UNROLL for (int i = 0; i < 4; i++) {
        const i64 row = blockIdx.x * TILE + lane_id() / 4 + i % 2 * 8;
        store8(out + row * matrix.chunks * CHUNK + own_column(i / 2), weights[i / 2][i % 2]);
    }
}

// `embed` of rows.cu, for a packed table. The grid's first axis is tokens. A row's whole tile is read.
KERNEL(128, 1)
embed_packed(float* out, int width, Matrix table, int first, int count, float scale, Batch batch) {
    wait_for_inputs();
    if (own_chunk() >= table.chunks) return;
    const int given = batch.tokens[blockIdx.x], row = batch.rows[blockIdx.x];
    const u32 index = known_token(given, batch.last_tokens, batch.row_count, row) - first;
    float weights[2][2][8] = {};
    if (index < count) dequantize(weights, table, index / TILE);
    UNROLL for (int i = 0; i < 4; i++) {
        if (index % TILE != lane_id() / 4 + i % 2 * 8 || own_column(i / 2) >= width) continue;
        UNROLL for (float& value : weights[i / 2][i % 2]) value *= scale;
        store8(out + (i64)blockIdx.x * width + own_column(i / 2), weights[i / 2][i % 2]);
    }
}
