// A norm that the next product makes for itself, which saves a launch. The bits are those of `add_norm`.
//
// Every block normalises the whole input into its shared memory. As all of them read the residual, none may
// change it: one block writes the new sum to another buffer, and the normed rows for later launches.
#pragma once
#include "decode_matmul.cuh"
#include "norm.cuh"

constexpr int FOLDED_TOKENS = 4;  // `folded_norm.MAX_TOKENS`
constexpr int PADDING = 4;  // puts the 64 bytes that two neighbouring tokens read at once in different banks
static_assert(ROW_THREADS == DECODE_THREADS);

struct FoldedNorm {  // `folded_norm.FoldedNorm`
    AddNorm norm;
    float4* total;  // null if there is nothing to fold

    DEVICE void prefetch_weight(int width) const {
        if (total && blockIdx.x == 0) prefetch(norm.weight, 4 * width, threadIdx.x, DECODE_THREADS);
    }

    // The whole block calls this. It gets x [tokens, width] itself, or else what the norm makes of it.
    DEVICE Inputs inputs(act* x, u32 share, int tokens, int width, bool writes) const {
        extern __shared__ __align__(16) Four rows[];
        __shared__ float of_warp[FOLDED_TOKENS][DECODE_WARPS];
        if (TOKENS > 8 || !total) return {x, share};
        const int pieces = width / 4;
        float squares[FOLDED_TOKENS] = {};
        ROLLED for (int first = threadIdx.x; first < pieces; first += 2 * ROW_THREADS)
            add_two_rounds(squares, first, tokens, pieces);
        UNROLL for (int token = 0; token < FOLDED_TOKENS; token++) {
            const float sum = warp_sum(squares[token]);
            if (lane_id() == 0) of_warp[token][warp_id()] = sum;
        }
        __syncthreads();
        ROLLED for (int token = 0; token < tokens; token++) {  // these loads find their values in L1
            const float sum = warp_sum<DECODE_WARPS>(of_warp[token][lane_id() % DECODE_WARPS]);
            const float inverse = norm.inverse_rms(sum, width);
            ROLLED for (int i = threadIdx.x; i < pieces; i += ROW_THREADS) {
                const int at = token * pieces + i;
                const float4 y = norm.add(norm.residual[at], norm.update ? norm.update[at] : Four{});
                const Four normed = rows[at + token * 2 * PADDING] = normalised(y, inverse, norm.weight[i]);
                if (writes) total[at] = y, reinterpret_cast<Four*>(x)[at] = normed;
            }
        }
        __syncthreads();
        return {reinterpret_cast<const act*>(rows), 1, PADDING};
    }

    // This is all latency, so the loads for all tokens are issued before any is awaited.
    DEVICE void add_two_rounds(float (&squares)[FOLDED_TOKENS], int first, int tokens, int pieces) const {
        float4 sums[2 * FOLDED_TOKENS] = {};
        Four added[2 * FOLDED_TOKENS] = {};
        UNROLL for (int k = 0; k < 2 * FOLDED_TOKENS; k++) {
            const int token = k / 2, i = first + k % 2 * ROW_THREADS;
            const bool exists = token < tokens && i < pieces;
            if (exists) sums[k] = norm.residual[token * pieces + i];
            if (exists && norm.update) added[k] = norm.update[token * pieces + i];
        }
        UNROLL for (int k = 0; k < 2 * FOLDED_TOKENS; k++)
            squares[k / 2] = add_squares(norm.add(sums[k], added[k]), squares[k / 2]);
    }
};
