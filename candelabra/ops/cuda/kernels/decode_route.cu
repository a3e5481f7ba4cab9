// The first of the three launches of a small batch's mixture of experts: all that needs no routed weights.
// Defines: SHARED_FORM, SHARED_UP_FORM, TOKENS, EXPERTS_PER_LANE.
//
// The first blocks multiply by the router, and the last of them to finish chooses the experts and groups the
// tokens. Meanwhile the others keep the memory busy with the shared expert's gate and up.
#include "folded_norm.cuh"
#include "routing.cuh"

// The blocks of one of the launch's two products: `decode_matmul.DecodeGrid`.
struct DecodeGrid {
    int strips, splits, tiles;

    DEVICE int blocks() const { return strips * splits; }
    DEVICE Place place_of(int block) const {
        return {block / splits, block % splits, splits, block / splits};
    }
};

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
decode_route(Router router, int* groups, FoldedNorm norm, act* x, int tokens,
             u32* arrivals,  // a counter for all of the router's blocks
             Output logits, Matrix router_matrix, DecodeGrid router_grid,
             Output hidden, Matrix gate_up, Matrix up, DecodeGrid gate_up_grid, u32 prefetched,
             Upcoming upcoming) {
    __shared__ __align__(16) float sums[TOKENS * DECODE_WARPS * TILE];
    __shared__ int experts[TOKENS * 32];
    const int width = router_matrix.chunks * CHUNK, shared_block = (int)blockIdx.x - router_grid.blocks();
    const Strip<Plain> routing{logits, router_matrix, router_grid.tiles, router_grid.place_of(blockIdx.x)};
    const Strip<SHARED_FORM, SHARED_UP_FORM> shared{hidden, gate_up, gate_up_grid.tiles,
                                                    gate_up_grid.place_of(shared_block), &up};
    if (shared_block < 0) routing.prefetch(prefetched);
    else shared.prefetch(prefetched);
    norm.prefetch_weight(width);
    wait_for_inputs();

    const Group<TOKENS> all(nullptr, 0, tokens);
    const Inputs inputs = norm.inputs(x, 1, tokens, width, blockIdx.x == gridDim.x - 1);
    if (shared_block < 0) routing.multiply<128>(sums, inputs, all);
    else shared.multiply<128>(sums, inputs, all);
    upcoming.prefetch_share(blockIdx.x, gridDim.x);  // memory has nothing to do until the experts are known
    if (shared_block >= 0 || !is_last_block(arrivals, router_grid.blocks())) return;
    ROLLED for (int token = warp_id(); token < tokens; token += DECODE_WARPS) {
        const int expert = router.choose(token);
        if (lane_id() < router.top_k) experts[token * router.top_k + lane_id()] = expert;
    }
    __syncthreads();
    group_pairs(groups, experts, tokens * router.top_k);
}
