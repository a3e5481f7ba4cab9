// A residual sum and its norm, for the kernel that does only that and for those that do it on the side.
//
// A thread takes 4 elements at a time, so that a warp's accesses to fp32 are contiguous. Every fused
// multiply-add is spelled out, so all kernels get the same bits.
#pragma once
#include "common.cuh"

constexpr int ROW_THREADS = 256;

// A block goes round a row up to `rounds` times. That bound has no effect on results.
#define FOR_PIECES(round, rounds, i, width) \
    UNROLL for (int round = 0; round < rounds; round++) \
        if (const int i = round * ROW_THREADS + threadIdx.x; i < width / 4)

using Four = uint2;  // activations

struct AddNorm {  // `interface.AddNorm`
    float4* residual;
    const Four* update;  // may be null
    float scale;
    const float4* weight;
    float eps;

    DEVICE float4 add(float4 y, Four x) const {
        const float2 a = unpack2(x.x), b = unpack2(x.y);
        return {fmaf(scale, a.x, y.x), fmaf(scale, a.y, y.y), fmaf(scale, b.x, y.z), fmaf(scale, b.y, y.w)};
    }

    // The whole block calls this, and `take(i, sum, normed)` gets each piece of a token's row.
    // In decode this is all latency, so all loads are issued before any is awaited, and made only once.
    template <int MOST, class Take> DEVICE void each_piece(int token, int width, Take take) const {
        const i64 row = (i64)token * width / 4;
        float4 sum[MOST] = {}, gain[MOST] = {};
        Four added[MOST] = {};
        float squares = 0;
        FOR_PIECES(round, MOST, i, width) {
            sum[round] = residual[row + i], gain[round] = weight[i];
            if (update) added[round] = update[row + i];
        }
        FOR_PIECES(round, MOST, i, width) {
            const float4 y = sum[round] = add(sum[round], added[round]);
            squares = fmaf(y.x, y.x, fmaf(y.y, y.y, fmaf(y.z, y.z, fmaf(y.w, y.w, squares))));
        }
        const float inverse = rsqrtf(block_sum<ROW_THREADS>(squares) / width + eps);
        FOR_PIECES(round, MOST, i, width) {
            const float4 y = sum[round], g = gain[round];
            take(i, y, Four{pack2(y.x * inverse * g.x, y.y * inverse * g.y),
                            pack2(y.z * inverse * g.z, y.w * inverse * g.w)});
        }
    }
};
