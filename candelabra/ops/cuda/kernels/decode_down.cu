// The last launch of a small batch's mixture of experts: every down projection, and their weighted sum.
// Define: TOKENS. A block makes one tile of outputs.
//
// An expert's K is short, so the experts take the place of a split of K: warps take turns at slices of the
// groups and of the shared expert. Each result is a term with its own place in shared memory, by token and
// choice, so a token's sum has the same order whichever tokens shared its experts.
#include "decode_matmul.cuh"

constexpr int WARPS = 16;
constexpr int REGISTERS = 112;  // of 128: the matrix and the term take the rest

// Where the result for one of a group's slots goes, and what multiplies it. Lane i knows slot i's.
struct Term {
    int token, index;
    float weight;

    DEVICE void keep(Sums sums, const float (&c)[OCTETS][4], int slots) const {
        const int g = lane_id() / 4, t = lane_id() % 4;
        UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
            const int slot = i / 2 * 8 + 2 * t + i % 2;
            const Term own{__shfl_sync(ALL_LANES, token, slot), __shfl_sync(ALL_LANES, index, slot),
                           __shfl_sync(ALL_LANES, weight, slot)};
            if (slot < slots) {
                UNROLL for (int r = 0; r < 2; r++)
                    *sums.at(own.token, own.index * TILE + g + 8 * r) = own.weight * c[i / 2][i % 2 + 2 * r];
            }
        }
    }
};

KERNEL(32 * WARPS, 1)
decode_down(act* out, int columns, int tokens, int top_k, const int* groups, const float* weights,
            MATRIX_PARAMETERS(down), const act* hidden, int slices, MATRIX_PARAMETERS(shared),
            const act* shared_hidden, int shared_slices) {
    extern __shared__ __align__(16) float terms[];
    const int count = top_k * slices + shared_slices;
    const Sums sums{terms, ceil_div(count, 2) * 2 * TILE, count, TILE};
    // The last warps start with a slice of the shared expert, which is a negative item.
    const int first = warp_id() < WARPS - shared_slices ? warp_id() : warp_id() - WARPS;
    ROLLED for (int item = first; item < tokens * top_k * slices; item += WARPS) {
        const bool is_shared = item < 0;
        const Group<TOKENS> group(is_shared ? nullptr : groups, max(item, 0) >> log2_of(slices), tokens);
        if (!group.count) continue;
        const int slice = is_shared ? -1 - item : item & (slices - 1);
        const u32 row = group.row(min(lane_id(), group.count - 1));
        const int token = is_shared ? row : row / top_k, choice = is_shared ? top_k : row - token * top_k;
        const Term term{token, choice * slices + slice, weights[token * (top_k + 1) + choice]};
        const Matrix matrix = is_shared ? MATRIX(shared) : MATRIX(down);
        float c[OCTETS][4] = {};
        multiply_slice<REGISTERS>(AnyForm{}, c, matrix, blockIdx.x, slice, is_shared ? shared_slices : slices,
                                  is_shared ? shared_hidden : hidden, group, 1);
        term.keep(sums, c, group.count);
    }
    const Group<TOKENS> all(nullptr, 0, tokens);
    Output{out, columns, columns}.write<32 * WARPS>(sums, all, {(int)blockIdx.x, 0, 1});
}
