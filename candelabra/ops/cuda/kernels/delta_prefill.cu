// The delta rule for sequences with several new tokens, on tensor cores, in chunks of 16 tokens.
//
// Let S be the state before a chunk, k and q of unit length, and g(i) the decay from there through token i.
// Token i adds d_i k_i^T to the state, and these changes depend on each other through a triangular system:
//     d_i = beta_i (v_i - g(i) S k_i - sum over j < i of g(i) / g(j) (k_i . k_j) d_j)
//     y_i = g(i) S q_i + sum over j <= i of g(i) / g(j) (q_i . k_j) d_j
// Nothing but S ties a chunk to the one before. So `delta_prepare` convolves and inverts the system for all
// chunks at once, `delta_scan` walks through them with S in registers and nothing left to do but products,
// and `delta_finish` applies the gated norm. Scratch is indexed by token, so only their number sizes it.
#include "delta.cuh"
#include "tile.cuh"

constexpr int THREADS = 128, WARPS = THREADS / 32;
constexpr int CHUNK = 16;
constexpr int PITCH = DIM + 8;  // of rows in shared memory: 8 rows then start in 8 different groups of banks

// What the scan needs for token i of a chunk and one value head. Queries and keys are kept as they leave the
// convolution: their scales are folded in here.
struct __align__(16) Recipe {
    act solve[CHUNK];  // d_i = sum of solve[j] (v_j - recall_j S k_j)
    act mix[CHUNK];  // y_i = answer S q_i + sum of mix[j] d_j
    float recall, answer;
    float keep, fade;  // the next S = fade S + sum of keep_j d_j k_j^T
};
static_assert(sizeof(Recipe) == 80, "the host allocates them, and 80 bytes apart they share no banks");

enum { KK, QK, QQ };
using Dots = float[3][CHUNK][CHUNK];

// Sixteen lanes write a head's recipes: lane j takes token j's gates and column j of both matrices.
DEVICE void write_recipes(Recipe* recipes, int stride, int count, const Dots& dots, float log_decay,
                          float beta) {
    const int j = threadIdx.x % CHUNK;
    const auto of_token = [](float x, int i) { return __shfl_sync(ALL_LANES, x, i, CHUNK); };
    UNROLL for (int step = 1; step < CHUNK; step *= 2) {
        const float earlier = __shfl_up_sync(ALL_LANES, log_decay, step, CHUNK);
        if (j >= step) log_decay += earlier;
    }
    const float k_scale = key_scale(dots[KK][j][j]), q_scale = query_scale(dots[QQ][j][j]);
    const float whole = of_token(log_decay, CHUNK - 1);
    if (j < count) {
        Recipe& own = recipes[j * stride];
        own.recall = __expf(log_decay) * k_scale, own.answer = __expf(log_decay) * q_scale;
        own.keep = __expf(whole - log_decay) * k_scale, own.fade = __expf(whole);
    }

    // Forward substitution. The decay factors out of the system, and is put back as each entry is written.
    float scaled[CHUNK];
    UNROLL for (int i = 0; i < CHUNK; i++) {
        float sum = 0;
        UNROLL for (int l = 0; l < i; l++) sum += dots[KK][i][l] * scaled[l];
        const float scale = of_token(k_scale, i), solved = of_token(beta, i) * ((i == j) - scale * sum);
        scaled[i] = scale * solved;
        const float since = of_token(log_decay, i) - log_decay, decay = j <= i ? __expf(since) : 0;
        const float overlap = of_token(q_scale, i) * k_scale * dots[QK][i][j];
        if (i < count) {
            recipes[i * stride].solve[j] = to_act(decay * solved);
            recipes[i * stride].mix[j] = to_act(decay * overlap);
        }
    }
}

// The grid is (chunks, key heads, sequences).
KERNEL(THREADS, 3) delta_prepare(
    act* mixed,  // [tokens, channels], after the convolution
    Recipe* recipes,  // [tokens, value_heads]
    const act* x, int stride, DeltaNet layer, act* window, Batch batch) {
    __shared__ __align__(16) act qk[2][CHUNK][PITCH];
    __shared__ __align__(16) Dots dots;
    wait_for_inputs();
    const int value_heads = layer.value_heads;
    const int* starts = batch.starts + batch.singles;
    const Layout layout{layer.key_heads, value_heads};
    const int start = starts[blockIdx.z], first = blockIdx.x * CHUNK, key_head = blockIdx.y;
    const int count = min(CHUNK, starts[blockIdx.z + 1] - start - first), channels = layout.channels();
    if (count <= 0) return;
    const i64 slot = batch.slot_of(start), token = start + first;
    window += slot * 3 * channels;
    const Inputs inputs{x + (i64)start * stride, stride, window, channels, batch.positions[start] == 0};
    x += token * stride;
    mixed += token * channels;

    ROLLED for (int i = 2 * threadIdx.x; i < layout.channels_of_key_head(); i += 2 * THREADS) {
        const int channel = layout.channel(key_head, i);
        const Filter filter(layer.conv, channels, channel);
        u32 pairs[3 + CHUNK];
        UNROLL for (int t = 0; t < 3; t++) pairs[t] = inputs.pair(first - 3 + t, channel);
        UNROLL for (int t = 0; t < CHUNK; t++)
            pairs[3 + t] = load_pair(x + (min(t, count - 1) * stride + channel));
        act* kept = &qk[i >= DIM][0][i & DIM - 1];
        UNROLL for (int t = 0; t < CHUNK; t++) {
            const float2 y = filter(pairs + t);
            const u32 pair = pack2(y.x, y.y);
            if (t < count) store_pair(mixed + (t * channels + channel), pair);
            if (i < 2 * DIM) store_pair(kept + t * PITCH, pair);
        }
    }
    __syncthreads();

    if (const int kind = warp_id(); kind <= QQ) {
        const act* left = &qk[kind == KK][tile_row()][tile_column()];
        const act* right = &qk[kind != QQ][tile_row()][tile_column()];
        Tile tile = {};
        UNROLL for (int dim = 0; dim < DIM; dim += 16) add_dots(tile, load_operand(left + dim), right + dim);
        FOR_TILE(n, i) dots[kind][Tile::row(i)][Tile::column(n, i)] = tile.at[n][i];
    }
    __syncthreads();

    ROLLED for (int pair = 2 * warp_id(); pair < layout.group(); pair += 2 * WARPS) {  // two heads to a warp
        const int member = pair + lane_id() / CHUNK, head = key_head * layout.group() + member;
        const int j = threadIdx.x % CHUNK, tokens = member < layout.group() ? count : 0;
        const act* own = x + j * stride;
        const float log_decay =
            j < tokens ? log_alpha(own[layout.a(head)], layer.decay[head], layer.dt_bias[head]) : 0;
        const float beta = j < tokens ? sigmoid(to_float(own[layout.b(head)])) : 0;
        write_recipes(recipes + token * value_heads + head, value_heads, tokens, dots, log_decay, beta);
    }
}

constexpr int SLICE = 16 * WARPS;  // the rows of a head's state that one block of the scan holds
constexpr int STAGES = 3;

// One chunk in shared memory. Past the end of the sequence it is all zeros, which change nothing.
struct __align__(16) Stage {
    act q[CHUNK][PITCH], k[CHUNK][PITCH], v[CHUNK][SLICE + 8];
    Recipe recipes[CHUNK];
};

// Advance a warp's 16 rows of the state by one chunk, and return their outputs: rows are values, columns are
// tokens. Tile rows g and g + 8 stand for values 2g and 2g + 1, so that a lane reads and writes pairs.
DEVICE Tile advance(Tile (&memory)[DIM / 16], const Stage& stage) {
    const int row = tile_row(), column = tile_column(), value = 16 * warp_id() + lane_id() / 4 * 2;
    Tile recalled = {}, y = {};
    UNROLL for (int j = 0; j < DIM / 16; j++) {
        const Operand rounded = to_operand(memory[j]);
        add_dots(recalled, rounded, &stage.k[row][16 * j + column]);
        add_dots(y, rounded, &stage.q[row][16 * j + column]);
    }
    Tile surprise, change = {};
    FOR_TILE(n, i) {
        const int token = Tile::column(n, i);
        const float2 v = unpack2(load_pair(&stage.v[token][value]));
        surprise.at[n][i] = (i < 2 ? v.x : v.y) - stage.recipes[token].recall * recalled.at[n][i];
        y.at[n][i] *= stage.recipes[token].answer;
    }
    add_dots(change, to_operand(surprise), stage.recipes[row].solve + column);
    add_dots(y, to_operand(change), stage.recipes[row].mix + column);

    FOR_TILE(n, i) change.at[n][i] *= stage.recipes[Tile::column(n, i)].keep;
    const Operand kept = to_operand(change);
    const float fade = stage.recipes[0].fade;
    UNROLL for (int j = 0; j < DIM / 16; j++) {
        FOR_TILE(n, i) memory[j].at[n][i] *= fade;
        add_product(memory[j], kept, &stage.k[row][16 * j + column]);
    }
    return y;
}

// Visit each pair that a lane holds, with its place in the stored state.
template <class Move> DEVICE void for_pairs(Tile (&memory)[DIM / 16], float* state, Move move) {
    UNROLL for (int n = 0; n < DIM / 8; n++)
        UNROLL for (int r = 0; r < 2; r++)
            move(memory[n / 2].at[n % 2] + 2 * r, *reinterpret_cast<float2*>(state + r * DIM + 8 * n));
}

// The grid is (slices, value heads, sequences). The state stays in fp32 accumulators from the first chunk to
// the last, each product leaves the next one's operand in place, and the warps share only what is copied in,
// two chunks ahead. `out` gets the outputs before their norm.
KERNEL(THREADS, 2) delta_scan(
    act* out, const act* mixed, const Recipe* recipes, const act* x, int stride, DeltaNet layer, act* window,
    float* state, Batch batch) {
    __shared__ Stage stages[STAGES];
    wait_for_inputs();
    const int value_heads = layer.value_heads;
    const int* starts = batch.starts + batch.singles;
    const Layout layout{layer.key_heads, value_heads};
    const int head = blockIdx.y, key_head = head / layout.group(), channels = layout.channels();
    const i64 start = starts[blockIdx.z], slot = batch.slot_of(start);
    const int count = starts[blockIdx.z + 1] - start, first_row = blockIdx.x * SLICE;
    window += slot * 3 * channels;
    const Inputs inputs{x + start * stride, stride, window, channels, batch.positions[start] == 0};

    const auto fetch = [&](int chunk) {  // 8 threads to a token
        Stage& stage = stages[chunk % STAGES];
        const int t = threadIdx.x / 8, piece = threadIdx.x % 8;
        const bool valid = chunk * CHUNK + t < count;
        const i64 token = start + (valid ? chunk * CHUNK + t : 0);
        const act* from = mixed + token * channels + 8 * piece;
        if (chunk * CHUNK < count) {
            UNROLL for (int dim = 0; dim < DIM; dim += 64) {
                cp_async(&stage.q[t][dim + 8 * piece], from + layout.q(key_head) + dim, valid);
                cp_async(&stage.k[t][dim + 8 * piece], from + layout.k(key_head) + dim, valid);
            }
            cp_async(&stage.v[t][8 * piece], from + layout.v(head) + first_row, valid);
            const uint4* recipe = reinterpret_cast<const uint4*>(recipes + token * value_heads + head);
            if (piece < sizeof(Recipe) / 16)
                cp_async(reinterpret_cast<uint4*>(stage.recipes + t) + piece, recipe + piece, valid);
        }
        cp_commit();
    };
    ROLLED for (int chunk = 0; chunk < STAGES - 1; chunk++) fetch(chunk);

    // The convolution is done with the window, so the sequence's blocks share the work of advancing it.
    const int thread = (head * gridDim.x + blockIdx.x) * THREADS + threadIdx.x;
    ROLLED for (int channel = 2 * thread; channel < channels; channel += 2 * gridDim.x * gridDim.y * THREADS)
        inputs.advance(count, channel);

    const int value = first_row + 16 * warp_id() + lane_id() / 4 * 2;
    state += ((slot * value_heads + head) * DIM + value) * DIM + Tile::column(0, 0);
    Tile memory[DIM / 16] = {};
    if (!inputs.is_new)
        for_pairs(memory, state, [](float* held, float2 stored) { held[0] = stored.x, held[1] = stored.y; });

    ROLLED for (int chunk = 0; chunk * CHUNK < count; chunk++) {
        cp_wait<STAGES - 2>();
        __syncthreads();
        fetch(chunk + STAGES - 1);
        const Tile y = advance(memory, stages[chunk % STAGES]);
        UNROLL for (int n = 0; n < 2; n++)
            UNROLL for (int i = 0; i < 2; i++) {
                const int token = chunk * CHUNK + Tile::column(n, i);
                act* to = out + ((start + token) * value_heads + head) * DIM + value;
                if (token < count) store_pair(to, pack2(y.at[n][i], y.at[n][i + 2]));
            }
    }
    for_pairs(memory, state, [](float* held, float2& stored) { stored = {held[0], held[1]}; });
}

// The grid is (tokens, value heads / WARPS).
KERNEL(THREADS) delta_finish(act* out, int first_token, const act* x, int stride, DeltaNet layer) {
    wait_for_inputs();
    const i64 token = first_token + blockIdx.x;
    const int head = blockIdx.y * WARPS + warp_id();
    if (head >= layer.value_heads) return;
    out += (token * layer.value_heads + head) * DIM;
    const act* z = x + token * stride + Layout{layer.key_heads, layer.value_heads}.z(head);
    gated_norm(out, z, layer, [&](int dim) { return unpack2(load_pair(out + dim)); });
}
