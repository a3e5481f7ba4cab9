// The delta rule for sequences with one new token, in one launch: convolution, gates, update and gated norm.
//
// The state is all that costs: it is read once and written once, 128 contiguous bytes by every 8 lanes. The
// grid is (slices, value heads, sequences), where a slice is some rows of a head's state; a row's arithmetic
// is the same however they are sliced. Each block convolves the query and key for itself while its first rows
// are on their way. The last block of a key head to finish knows that nobody reads the window any more, and
// that all outputs are there: it advances the one and normalises the others.
//
// A token's blocks also serve its drafts. While a row of the state is in registers, it takes in the drafts
// that the last step accepted and the token, is stored, and goes on through the new drafts. All of them pass
// through the same instructions, so a draft gets the bits of a plain step.
#include "delta.cuh"
#include "drafts.cuh"

constexpr int THREADS = 128;
constexpr int LANES = 8;  // to a row of the state
constexpr int ROWS_AT_ONCE = THREADS / LANES;
constexpr int TOKENS_AT_ONCE = 4;  // whose inputs are in flight together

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

// Convolve two channels of the tokens up to `last`, into places that lie `pitch` apart.
DEVICE void convolve(float* to, int pitch, const Inputs& inputs, int last, const float* conv, int channel) {
    const Filter filter(conv, inputs.channels, channel);
    u32 pairs[3 + TOKENS_AT_ONCE] = {};
    UNROLL for (int i = 0; i < 3; i++) pairs[i] = inputs.pair(i - 3 - inputs.folds, channel);
    ROLLED for (int first = -inputs.folds; first <= last; first += TOKENS_AT_ONCE) {
        UNROLL for (int i = 0; i < TOKENS_AT_ONCE; i++)
            if (first + i <= last) pairs[3 + i] = load_pair(inputs.of(first + i) + channel);
        ROLLED for (int t = first; t <= min(first + TOKENS_AT_ONCE - 1, last); t++, to += pitch) {
            *reinterpret_cast<float2*>(to) = filter(pairs);
            UNROLL for (int i = 0; i < 2 + TOKENS_AT_ONCE; i++) pairs[i] = pairs[i + 1];
        }
    }
}

// Shared memory holds, for each token that the state takes in, its query, its key and this slice's values.
KERNEL(THREADS, 4) delta_decode(
    act* out, const act* x, int stride, DeltaNet layer, act* window, float* state, Batch batch,
    act* pending,  // [slots, most_drafts, channels + 2 * value_heads]
    int most_drafts,
    float* unnormed,  // [sequences, value_heads, DIM]
    u32* counters, Upcoming upcoming) {
    extern __shared__ __align__(16) float mixed[];
    wait_for_inputs();
    const int key_heads = layer.key_heads, value_heads = layer.value_heads;
    const int* depths = batch.depths;
    const Layout layout{key_heads, value_heads};
    const int token = blockIdx.z, head = blockIdx.y, key_head = head / layout.group();
    if (depths && depths[token]) return;
    const int folds = depths ? batch.folds[token] : 0, drafts = count_drafts(depths, token, gridDim.z);
    const int slice = DIM / gridDim.x, first_row = blockIdx.x * slice;  // whole warps: a multiple of 4
    const int channels = layout.channels(), waiting = channels + 2 * value_heads, pitch = 2 * DIM + slice;
    const i64 slot = batch.slot_of(token);
    const bool is_padding = slot == NULL_SLOT;  // several would race for the slot, so none writes
    x += (i64)token * stride;
    state += ((slot * value_heads + head) * DIM + first_row) * DIM;
    window += slot * 3 * channels;
    pending += slot * most_drafts * waiting;
    unnormed += (i64)token * value_heads * DIM;
    const Inputs inputs{x, stride, window, channels, batch.positions[token] == 0, pending, waiting, folds};

    Share next = {};
    const auto load_row = [&](int row) {
        if (row < slice && !inputs.is_new) next.load(state + row * DIM);
    };
    load_row(threadIdx.x / LANES);

    // Lane i keeps the gates of the i-th token.
    const int own = min(lane_id() - folds, drafts);
    const act* gates = inputs.of(own) + (own < 0 ? channels : layout.b(0)) + head;
    const act b = gates[0], a = gates[value_heads];
    const float head_decay = layer.decay[head], head_bias = layer.dt_bias[head];
    UNROLL for (int first = 0; first < 3 * DIM; first += 2 * THREADS) {
        const int i = first + 2 * threadIdx.x, row = i - 2 * DIM;
        if (i >= pitch) break;
        const int channel = row < 0 ? layout.channel(key_head, i) : layout.v(head) + first_row + row;
        convolve(mixed + i, pitch, inputs, drafts, layer.conv, channel);
    }
    const float alphas = __expf(log_alpha(a, head_decay, head_bias)), betas = sigmoid(to_float(b));
    __syncthreads();
    if (token == 0) upcoming.prefetch_share(head * gridDim.x + blockIdx.x, value_heads * gridDim.x);

    Share q = {}, k = {};
    float q_scale = 0, k_scale = 0, overlap = 0, alpha = 0, beta = 0;
    ROLLED for (int row = threadIdx.x / LANES; row < slice; row += ROWS_AT_ONCE) {
        Share memory = next;
        load_row(row + ROWS_AT_ONCE);
        ROLLED for (int t = -folds; t <= drafts; t++) {
            const float* current = mixed + (folds + t) * pitch;
            if (folds || drafts || row < ROWS_AT_ONCE) {  // else they are still in the registers
                q.load(current), k.load(current + DIM);
                q_scale = query_scale(q.dot(q)), k_scale = key_scale(k.dot(k)), overlap = q.dot(k);
                alpha = __shfl_sync(ALL_LANES, alphas, folds + t);
                beta = __shfl_sync(ALL_LANES, betas, folds + t);
            }
            // Both products use the old state, so their shuffles overlap; `overlap` adds the update's part.
            const float recalled = alpha * memory.dot(k), answer = alpha * memory.dot(q);
            const float change = beta * (current[2 * DIM + row] - recalled * k_scale) * k_scale;
            memory.blend(alpha, change, k);
            if (t == 0 && !is_padding) memory.store(state + row * DIM);
            if (t >= 0 && threadIdx.x % LANES == 0)
                unnormed[(t * value_heads + head) * DIM + first_row + row] =
                    (answer + change * overlap) * q_scale;
        }
    }
    if (!is_last_block(counters + token * key_heads + key_head, gridDim.x * layout.group())) return;

    const int group = layout.group(), first_head = key_head * group;
    ROLLED for (int i = warp_id(); i < (1 + drafts) * group; i += THREADS / 32) {
        const int t = i / group, head = first_head + i % group, at = (t * value_heads + head) * DIM;
        const float2* y = reinterpret_cast<const float2*>(unnormed + at);
        gated_norm(out + (i64)token * value_heads * DIM + at, inputs.of(t) + layout.z(head), layer,
                   [&](int dim) { return __ldcg(y + dim / 2); });
    }
    if (is_padding) return;
    ROLLED for (int i = 2 * threadIdx.x; i < layout.channels_of_key_head(); i += 2 * THREADS) {
        const int channel = layout.channel(key_head, i);
        inputs.advance(1, channel);  // first, as it reads the drafts that the new ones replace
        ROLLED for (int first = 0; first < drafts; first += TOKENS_AT_ONCE) {
            u32 pairs[TOKENS_AT_ONCE];
            UNROLL for (int d = 0; d < TOKENS_AT_ONCE; d++)
                pairs[d] = load_pair(x + (i64)min(1 + first + d, drafts) * stride + channel);
            UNROLL for (int d = 0; d < TOKENS_AT_ONCE; d++)
                if (first + d < drafts) store_pair(pending + (first + d) * waiting + channel, pairs[d]);
        }
    }
    ROLLED for (int i = threadIdx.x; i < drafts * 2 * group; i += THREADS) {
        const int d = i / (2 * group), gate = i / group % 2 * value_heads + first_head + i % group;
        pending[d * waiting + channels + gate] = inputs.of(1 + d)[layout.b(0) + gate];
    }
}
