// The last launch of a small batch's mixture of experts: every down projection, and their weighted sum.
// Defines: FORM and SHARED (forms), TOKENS. A block makes one tile of outputs.
//
// An expert's K is short, so the experts take the place of a split of K: warps take turns at slices of the
// groups and of the shared expert. Each result is a term with its own place in shared memory, by token and
// choice, so a token's sum has the same order whichever tokens shared its experts.
#include "decode_matmul.cuh"

constexpr int WARPS = 16;

struct Term {
    int token, index;
    float weight;
};

// One warp. `weigh(slot)` says where the first slice of a slot's result goes, and what multiplies it.
template <class Form, class Weigh>
DEVICE void add_terms(Sums sums, const Matrix<Form>& matrix, int slice, int slices, const act* x,
                      const Group<TOKENS>& group, Weigh weigh) {
    const int g = lane_id() / 4, t = lane_id() % 4;
    const Term mine = weigh(min(lane_id(), group.count - 1));  // asked early, so that its loads overlap
    float c[OCTETS][4] = {};
    multiply_slice<128>(c, matrix, blockIdx.x, slice, slices, x, group, 1);
    UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
        const int slot = i / 2 * 8 + 2 * t + i % 2;
        const int token = __shfl_sync(ALL_LANES, mine.token, slot);
        const int index = __shfl_sync(ALL_LANES, mine.index, slot) + slice;
        const float weight = __shfl_sync(ALL_LANES, mine.weight, slot);
        if (slot < group.count) {
            UNROLL for (int r = 0; r < 2; r++)
                *sums.at(token, index * TILE + g + 8 * r) = weight * c[i / 2][i % 2 + 2 * r];
        }
    }
}

KERNEL(32 * WARPS, 1)
decode_down(act* out, int columns, int tokens, u32 top_k, const int* groups, const float* weights,
            MATRIX_PARAMETERS(down), const act* hidden, u32 slices, MATRIX_PARAMETERS(shared),
            const act* shared_hidden, int shared_slices) {
    extern __shared__ __align__(16) float terms[];
    const int count = top_k * slices + shared_slices;
    const Sums sums{terms, ceil_div(count, 2) * 2 * TILE, count, TILE};
    const Group<TOKENS> all(nullptr, 0, tokens);
    if (const int slice = WARPS - 1 - warp_id(); slice < shared_slices) {
        add_terms(sums, MATRIX(SHARED, shared), slice, shared_slices, shared_hidden, all, [&](int token) {
            return Term{token, int(top_k * slices), weights[token * (top_k + 1) + top_k]};
        });
    }
    ROLLED for (u32 item = warp_id(); item < tokens * top_k * slices; item += WARPS) {
        const Group<TOKENS> group(groups, item >> log2_of(slices), 0);
        if (!group.count) continue;
        add_terms(sums, MATRIX(FORM, down), item & (slices - 1), slices, hidden, group, [&](int slot) {
            const int pair = group.row(slot), token = pair / top_k;
            return Term{token, int(pair % top_k * slices), weights[pair + token]};
        });
    }
    Output{out, columns, columns}.write<32 * WARPS>(sums, all, {(int)blockIdx.x, 0, 1});
}
