// The first of the three launches of a small batch's mixture of experts: all that needs no routed weights.
// Define: TOKENS.
//
// The first blocks multiply by the router, and the last of them to finish chooses the experts and groups the
// tokens. Meanwhile the others keep the memory busy with the shared expert's gate and up.
//
// Given a norm, the kernel makes x too: every block for itself in shared memory, and one for the next launch
// as well. All blocks read the residual, so none may change it. That is left to decode_down.
#include "decode_matmul.cuh"
#include "norm.cuh"
#include "routing.cuh"

constexpr int ROUNDS = 4;  // of the norm, for `fused_experts.MAX_FOLDED_WIDTH`
constexpr int PADDING = 4;  // puts the 64 bytes that two neighbouring tokens read at once in different banks
static_assert(ROW_THREADS == DECODE_THREADS);

DEVICE Inputs normalise(const AddNorm& norm, act* x, int tokens, int width) {
    extern __shared__ __align__(16) Four rows[];
    ROLLED for (int token = 0; token < tokens; token++) {
        norm.each_piece<ROUNDS>(token, width, [&](int i, float4, Four normed) {
            rows[token * (width / 4 + 2 * PADDING) + i] = normed;
            if (blockIdx.x == gridDim.x - 1) reinterpret_cast<Four*>(x)[token * width / 4 + i] = normed;
        });
    }
    __syncthreads();
    return {reinterpret_cast<const act*>(rows), 1, PADDING};
}

// The blocks of one of the launch's two products: `matmul.DecodeGrid`.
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
decode_route(Router router, int* groups, AddNorm norm, act* x, int tokens,
             u32* arrivals,  // a counter for all of the router's blocks
             Output logits, Matrix router_matrix, DecodeGrid router_grid,
             Output hidden, Matrix gate_up, DecodeGrid gate_up_grid) {
    __shared__ __align__(16) float sums[TOKENS * DECODE_WARPS * TILE];
    __shared__ int experts[TOKENS * 32];
    const Group<TOKENS> all(nullptr, 0, tokens);
    const int width = router_matrix.chunks * CHUNK;
    const Inputs inputs = norm.residual ? normalise(norm, x, tokens, width) : Inputs{x};
    if (const int block = (int)blockIdx.x - router_grid.blocks(); block >= 0) {
        const Place place = gate_up_grid.place_of(block);
        multiply_strip<128, AnyForm>(sums, hidden, gate_up, gate_up_grid.tiles, inputs, all, place);
        return;
    }
    const Place place = router_grid.place_of(blockIdx.x);
    multiply_strip<128, OneOf<Plain>>(sums, logits, router_matrix, router_grid.tiles, inputs, all, place);
    if (!is_last_block(arrivals, router_grid.blocks())) return;
    ROLLED for (int token = warp_id(); token < tokens; token += DECODE_WARPS) {
        const int expert = router.choose(token);
        if (lane_id() < router.top_k) experts[token * router.top_k + lane_id()] = expert;
    }
    __syncthreads();
    group_pairs(groups, experts, tokens * router.top_k);
}
