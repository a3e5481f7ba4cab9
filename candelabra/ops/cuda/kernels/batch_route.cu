// A large batch's mixture of experts, but for its matrix products.
#include "routing.cuh"

// A warp for each token.
KERNEL(128) choose_experts(Router router, int tokens) {
    wait_for_inputs();
    const int token = blockIdx.x * 4 + warp_id();
    if (token < tokens) router.choose(token);
}

// The block goes through all pairs. A thread has several loads in flight, or a prefill would wait for each.
template <class Visit> DEVICE void each_pair(const int* chosen, int pairs, Visit visit) {
    constexpr int AT_ONCE = 8;
    ROLLED for (int first = threadIdx.x; first < pairs; first += AT_ONCE * blockDim.x) {
        int experts[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const int pair = first + i * blockDim.x;
            experts[i] = pair < pairs ? chosen[pair] : -1;
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++)
            if (experts[i] >= 0) visit(first + i * blockDim.x, experts[i]);
    }
}

// One block: a counting sort of the pairs by expert, into the table that `Group` reads. The atomics decide
// only which tokens share a group, and no token's result depends on that.
KERNEL(1024) group_pairs(int* groups, int group_count, u32 capacity, const int* chosen, int pairs) {
    __shared__ u32 counts[MAX_EXPERTS], slots[MAX_EXPERTS];
    wait_for_inputs();
    const int thread = threadIdx.x, threads = blockDim.x, width = 2 + capacity;
    ROLLED for (int expert = thread; expert < MAX_EXPERTS; expert += threads) counts[expert] = 0;
    ROLLED for (int group = thread; group < group_count; group += threads)
        groups[group * width] = groups[group * width + 1] = 0;
    __syncthreads();
    each_pair(chosen, pairs, [&](int, int expert) { atomicAdd(&counts[expert], 1); });
    __syncthreads();
    if (warp_id() == 0) {
        int used = 0;
        ROLLED for (int expert = thread; expert < MAX_EXPERTS; expert += 32) {
            const int count = counts[expert], needed = (count + capacity - 1) / capacity;
            int through = needed;
            UNROLL for (int step = 1; step < 32; step *= 2) {
                const int before = __shfl_up_sync(ALL_LANES, through, step);
                if (thread >= step) through += before;
            }
            const int first = used + through - needed;
            slots[expert] = first * capacity;
            ROLLED for (int i = 0; i < needed; i++) {
                groups[(first + i) * width] = expert;
                groups[(first + i) * width + 1] = min(capacity, count - i * capacity);
            }
            used += __shfl_sync(ALL_LANES, through, 31);
        }
    }
    __syncthreads();
    each_pair(chosen, pairs, [&](int pair, int expert) {
        const u32 slot = atomicAdd(&slots[expert], 1);
        groups[slot / capacity * width + 2 + slot % capacity] = pair;
    });
}

// out [token] = the weighted sum of results [token][top_k] and, if there is one, of shared [token].
// A thread makes 8 outputs. Rows of `results` and `shared` lie `stride` apart, a multiple of 8.
KERNEL(128) add_experts(act* out, int columns, const act* results, const act* shared, int stride,
                        const float* weights, int top_k) {
    wait_for_inputs();
    const i64 token = blockIdx.x;
    const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
    if (column >= columns) return;
    float sum[8] = {};
    _Pragma("unroll 4") for (int k = 0; k < top_k + (shared != nullptr); k++) {
        float y[8];
        load8(y, (k < top_k ? results + (token * top_k + k) * stride : shared + token * stride) + column);
        const float weight = weights[token * (top_k + 1) + k];
        UNROLL for (int i = 0; i < 8; i++) sum[i] += weight * y[i];
    }
    act* to = out + token * columns + column;
    if (columns % 8 == 0) return store8(to, sum);
    UNROLL for (int i = 0; i < 8; i++) {
        if (column + i < columns) to[i] = to_act(sum[i]);
    }
}
