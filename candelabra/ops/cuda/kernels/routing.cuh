// The choice of a token's experts. Define: EXPERTS_PER_LANE.
#pragma once
#include "operands.cuh"

constexpr int MAX_EXPERTS = 32 * EXPERTS_PER_LANE;

// How logits become a `Routing`: `experts.RouterStruct`.
struct Router {
    float* logits;  // [tokens][stride]: the experts', then the shared expert's if that is gated
    int stride, experts, top_k, score;
    bool renormalize, shared_gated;
    Routing routing;

    // One warp. Lane k < top_k returns the k-th expert.
    //
    // Lanes hold runs of logits as integers that sort alike, so even NaNs give distinct, valid experts.
    // The lowest lane with the largest key has the lowest such expert: a round needs one reduction, not two.
    DEVICE int choose(int token) const {
        constexpr int PER_LANE = EXPERTS_PER_LANE;
        const int lane = lane_id();
        const float* row = logits + token * stride;
        const float gate = shared_gated ? __ldcg(row + experts) : INFINITY;
        float values[PER_LANE];
        u32 keys[PER_LANE];  // 0 is out of the running
        UNROLL for (int i = 0; i < PER_LANE; i++) {
            const bool exists = lane * PER_LANE + i < experts;
            values[i] = exists ? __ldcg(row + lane * PER_LANE + i) : -INFINITY;
            keys[i] = exists ? key_of(values[i]) : 0;
        }
        int expert = 0;
        u32 key = 0;
        ROLLED for (int k = 0; k < top_k; k++) {
            u32 mine = keys[0];
            int at = 0;
            UNROLL for (int i = 1; i < PER_LANE; i++) {
                if (keys[i] > mine) mine = keys[i], at = i;
            }
            const u32 best = largest(mine);
            const int winner = __ffs(__ballot_sync(ALL_LANES, mine == best)) - 1;
            UNROLL for (int i = 0; i < PER_LANE; i++) keys[i] = lane == winner && i == at ? 0 : keys[i];
            const int found = __shfl_sync(ALL_LANES, lane * PER_LANE + at, winner);
            if (lane == k) expert = found, key = best;
        }
        const float top = value_of(__shfl_sync(ALL_LANES, key, 0));
        const float own = score == SOFTMAX ? __expf(value_of(key) - top) : sigmoid(value_of(key));
        const float odds = lane < top_k ? own : 0;
        float all = 0;
        UNROLL for (int i = 0; i < PER_LANE; i++) all += __expf(values[i] - top);
        const float total = renormalize || score == SOFTMAX ? warp_sum(renormalize ? odds : all) : 1;
        if (lane < top_k) {
            routing.chosen[token * top_k + lane] = expert;
            routing.weights[token * (top_k + 1) + lane] = __fdividef(odds, total);
        }
        if (lane == 0) routing.weights[token * (top_k + 1) + top_k] = sigmoid(gate);
        return expert;
    }

    static DEVICE u32 key_of(float value) {
        const u32 bits = value == 0 ? 0 : __float_as_uint(value);  // -0 ties with 0
        return max(1u, bits >> 31 ? ~bits : bits | 1u << 31);
    }

    static DEVICE float value_of(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

    static DEVICE u32 largest(u32 key) {
#if __CUDA_ARCH__ >= 800
        return __reduce_max_sync(ALL_LANES, key);
#else
        return warp_max(key);
#endif
    }
};
