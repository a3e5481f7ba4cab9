// The delta rule for sequences with one new token, in one launch: convolution, gates, update and gated norm.
//
// The state is all that costs: it is read once and written once, 128 contiguous bytes by every 8 lanes. The
// grid is (slices, value heads, sequences), where a slice is some rows of a head's state; a row's arithmetic
// is the same however they are sliced. Each block convolves the query and key for itself while its first rows
// are on their way. The last block of a key head to finish knows that nobody reads the window any more, and
// that all outputs are there: it advances the one and normalises the others.
#include "delta.cuh"

constexpr int THREADS = 128;
constexpr int LANES = 8;  // to a row of the state
constexpr int ROWS_AT_ONCE = THREADS / LANES;

// A lane's share of a vector over the keys: 4 dims out of every 32.
struct Share {
    float4 at[DIM / 32];

    DEVICE void load(const float* vector) {
        UNROLL for (int j = 0; j < DIM / 32; j++)
            at[j] = reinterpret_cast<const float4*>(vector)[LANES * j + threadIdx.x % LANES];
    }
    DEVICE void store(float* vector) const {
        UNROLL for (int j = 0; j < DIM / 32; j++)
            reinterpret_cast<float4*>(vector)[LANES * j + threadIdx.x % LANES] = at[j];
    }
    DEVICE float dot(const Share& other) const {
        float sum = 0;
        UNROLL for (int j = 0; j < DIM / 32; j++) {
            const float4 a = at[j], b = other.at[j];
            sum += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
        }
        return warp_sum<LANES>(sum);
    }
    DEVICE void blend(float own, float added, const Share& other) {
        UNROLL for (int j = 0; j < DIM / 32; j++) {
            const float4 a = at[j], b = other.at[j];
            at[j] = {own * a.x + added * b.x, own * a.y + added * b.y, own * a.z + added * b.z,
                     own * a.w + added * b.w};
        }
    }
};

KERNEL(THREADS, 4) delta_decode(
    act* out, const act* x, int stride, int key_heads, int value_heads, const float* conv, const float* decay,
    const float* dt_bias, const float* norm, float eps, act* window, float* state, const int* positions,
    const int* rows, const int* slots,
    float* unnormed,  // [sequences, value_heads, DIM]
    u32* counters) {
    __shared__ __align__(16) float mixed[3 * DIM];  // the query, the key, and this slice's values
    const Layout layout{key_heads, value_heads};
    const int token = blockIdx.z, head = blockIdx.y, key_head = head / layout.group();
    const int slice = DIM / gridDim.x, first_row = blockIdx.x * slice;  // whole warps: a multiple of 4
    const i64 slot = slots[rows[token]];
    const bool is_padding = slot == NULL_SLOT;  // several would race for the slot, so none writes
    x += (i64)token * stride;
    state += ((slot * value_heads + head) * DIM + first_row) * DIM;
    unnormed += (i64)token * value_heads * DIM;
    const int channels = layout.channels();
    const Inputs inputs{x, stride, window + slot * 3 * channels, channels, positions[token] == 0};

    Share next = {};
    const auto prefetch = [&](int row) {
        if (row < slice && !inputs.is_new) next.load(state + row * DIM);
    };
    prefetch(threadIdx.x / LANES);

    const float alpha = __expf(log_alpha(x[layout.a(head)], decay[head], dt_bias[head]));
    const float beta = sigmoid(to_float(x[layout.b(head)]));
    UNROLL for (int first = 0; first < 3 * DIM; first += 2 * THREADS) {
        const int i = first + 2 * threadIdx.x;
        if (i >= 2 * DIM + slice) break;
        const int row = i - 2 * DIM;
        const int channel = row < 0 ? layout.channel(key_head, i) : layout.v(head) + first_row + row;
        u32 pairs[4];
        UNROLL for (int tap = 0; tap < 4; tap++) pairs[tap] = inputs.pair(tap - 3, channel);
        *reinterpret_cast<float2*>(mixed + i) = Filter(conv, channels, channel)(pairs);
    }
    __syncthreads();

    Share q, k;
    q.load(mixed);
    k.load(mixed + DIM);
    const float q_scale = query_scale(q.dot(q)), k_scale = key_scale(k.dot(k)), overlap = q.dot(k);
    ROLLED for (int row = threadIdx.x / LANES; row < slice; row += ROWS_AT_ONCE) {
        Share memory = next;
        prefetch(row + ROWS_AT_ONCE);
        // Both products use the old state, so their shuffles overlap; `overlap` adds what the update brings.
        const float recalled = alpha * memory.dot(k), answer = alpha * memory.dot(q);
        const float change = beta * (mixed[2 * DIM + row] - recalled * k_scale) * k_scale;
        memory.blend(alpha, change, k);
        if (!is_padding) memory.store(state + row * DIM);
        if (threadIdx.x % LANES == 0)
            unnormed[head * DIM + first_row + row] = (answer + change * overlap) * q_scale;
    }
    if (!is_last_block(counters + token * key_heads + key_head, gridDim.x * layout.group())) return;

    ROLLED for (int i = warp_id(); i < layout.group(); i += THREADS / 32) {
        const int head = key_head * layout.group() + i;
        const float2* y = reinterpret_cast<const float2*>(unnormed + head * DIM);
        gated_norm(out + ((i64)token * value_heads + head) * DIM, x + layout.z(head), norm, eps,
                   [&](int dim) { return __ldcg(y + dim / 2); });
    }
    if (is_padding) return;
    ROLLED for (int i = 2 * threadIdx.x; i < layout.channels_of_key_head(); i += 2 * THREADS)
        inputs.advance(1, layout.channel(key_head, i));
}
