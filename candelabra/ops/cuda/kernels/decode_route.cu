// The first of the three launches of a small batch's mixture of experts: all that needs no routed weights.
// Define: TOKENS.
//
// The first blocks multiply by the router, a tile each, and the last of them to finish chooses the experts
// and groups the tokens. Meanwhile the others keep the memory busy with the shared expert's gate and up.
#include "decode_matmul.cuh"
#include "routing.cuh"

// Group p belongs to pair p if no earlier pair has its expert, and is empty otherwise.
DEVICE void group_pairs(int* groups, const int* experts, int pairs) {
    ROLLED for (int pair = threadIdx.x; pair < pairs; pair += DECODE_THREADS) {
        int* group = groups + pair * (2 + TOKENS);
        const int expert = experts[pair];
        int count = 0;
        bool leads = true;
        _Pragma("unroll 4") for (int other = 0; other < pairs; other++) {
            if (experts[other] != expert) continue;
            leads &= other >= pair;
            if (leads) group[2 + count++] = other;
        }
        group[0] = expert, group[1] = count;
    }
}

KERNEL(DECODE_THREADS, 2)
decode_route(ROUTING_PARAMETERS(routing), int* groups, u32* counter, MATRIX_PARAMETERS(router), const act* x,
             int tokens, OUTPUT_PARAMETERS(hidden), MATRIX_PARAMETERS(gate_up), int tiles, int splits) {
    __shared__ __align__(16) float sums[TOKENS * DECODE_WARPS * TILE];
    __shared__ int experts[TOKENS * 32];
    const Group<TOKENS> all(nullptr, 0, tokens);
    if (const int block = (int)blockIdx.x - router_tiles; block >= 0) {
        const Place place{block / splits, block % splits, splits, block / splits};
        multiply_strip<128, AnyForm>(sums, OUTPUT(hidden), MATRIX(gate_up), tiles, x, all, 1, place);
        return;
    }
    const Routing routing = ROUTING(routing);
    const Output logits{routing_logits, routing.stride, routing.stride, true};
    multiply_strip<128, OneOf<Plain>>(sums, logits, MATRIX(router), 1, x, all, 1, {(int)blockIdx.x, 0, 1});
    if (!is_last_block(counter, router_tiles)) return;
    ROLLED for (int token = warp_id(); token < tokens; token += DECODE_WARPS) {
        const int expert = routing.choose(token);
        if (lane_id() < routing.top_k) experts[token * routing.top_k + lane_id()] = expert;
    }
    __syncthreads();
    group_pairs(groups, experts, tokens * routing.top_k);
}
