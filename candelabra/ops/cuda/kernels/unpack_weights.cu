// Packed weights as row-major activations, for cuBLAS to multiply in a long prefill. Define: FORM.
// The grid is (tiles, chunks / 4): a warp takes one chunk of one tile.
#include "weights.cuh"

using Form = FORM;

KERNEL(128) unpack_weights(act* out, Matrix matrix, int first_tile) {
    wait_for_inputs();
    const int tile = first_tile + blockIdx.x, chunk = 4 * blockIdx.y + warp_id();
    const int g = lane_id() / 4, t = lane_id() % 4;
    if (chunk >= matrix.chunks) return;
    const auto place = [&](int h) {
        return 8 * (tile * matrix.groups + matrix.group_of<Form>(chunk, own_span<Form>(h) % Form::SPANS)) + g;
    };
    Chunk<Form> packed = {};
    const uint4* codes = matrix.codes_of<Form>(tile) + chunk * 8 * Form::BITS + lane_id();
    UNROLL for (int i = 0; i < Form::BITS / 4; i++) packed.codes[i] = load16_once(codes + 32 * i);
    UNROLL for (int h = 0; h < Form::HAS_BYTES * BYTES<Form>; h++)
        packed.bytes[h] = matrix.bytes[place(h)];
    const Operands<Form> operands = unpack(packed);
    float gains[] = {1, 1, 1, 1};
    matrix.gain_of(tile).apply<Form>(gains);

    UNROLL for (int h = 0; h < 2; h++) {
        const float2 scales = Form::IS_SCALED ? unpack_fp16(matrix.scales[place(h)]) : float2{1, 1};
        const u32(&early)[4] = operands.a[2 * h], (&late)[4] = operands.a[2 * h + 1];
        UNROLL for (int r = 0; r < 2; r++) {
            float x[8];
            unpack8(x, {early[r], early[2 + r], late[r], late[2 + r]});
            UNROLL for (float& value : x) value *= (r ? scales.y : scales.x) * gains[2 * r];
            const i64 row = blockIdx.x * TILE + g + 8 * r;
            store8(out + (row * matrix.chunks + chunk) * CHUNK + 32 * h + 8 * t, x);
        }
    }
}
