// The choice of a token's experts.
#pragma once
#include "common.cuh"

constexpr int MAX_EXPERTS = 512;

struct Routing {
    const float* logits;  // [tokens][stride]: the experts', then the shared expert's
    int stride, experts, top_k;
    bool renormalize, shared;
    int* chosen;     // [tokens][top_k]
    float* weights;  // [tokens][top_k + 1]: the last is the shared expert's

    // One warp. Lane k < top_k returns the k-th expert.
    DEVICE int choose(int token) const {
        return experts <= 256 ? choose_among<256 / 32>(token) : choose_among<MAX_EXPERTS / 32>(token);
    }

    // Lanes hold runs of logits as integers that sort alike, so even NaNs give distinct, valid experts.
    // The lowest lane with the largest key has the lowest such expert: a round needs one reduction, not two.
    template <int PER_LANE> DEVICE int choose_among(int token) const {
        const int lane = lane_id();
        const float* row = logits + token * stride;
        const float gate = shared ? __ldcg(row + experts) : 0;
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
        const float odds = lane < top_k ? __expf(value_of(key) - top) : 0;
        float all = 0;
        UNROLL for (int i = 0; i < PER_LANE; i++) all += __expf(values[i] - top);
        const float total = warp_sum(renormalize ? odds : all);
        if (lane < top_k) {
            chosen[token * top_k + lane] = expert;
            weights[token * (top_k + 1) + lane] = __fdividef(odds, total);
        }
        if (lane == 0) weights[token * (top_k + 1) + top_k] = sigmoid(gate);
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

// Kernels take no structs. These match `experts.Routing`.
#define ROUTING_PARAMETERS(r)                                                                               \
    float *r##_logits, int r##_stride, int r##_experts, int r##_top_k, int r##_renormalize, int r##_shared, \
        int *r##_chosen, float *r##_weights
#define ROUTING(r)                                                                                  \
    (Routing{r##_logits, r##_stride, r##_experts, r##_top_k, r##_renormalize != 0, r##_shared != 0, \
             r##_chosen, r##_weights})
