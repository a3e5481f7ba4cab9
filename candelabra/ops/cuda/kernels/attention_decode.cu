// Attention for sequences with one new token, in one launch: norm, rotation, store, softmax and gate.
//
// The grid is (splits, KV heads * tiles, sequences). A tile is up to 8 query heads of one KV head, which
// share every key and value that is read. The cached context is cut into splits by its length alone, so a
// sequence's sums are the same in any batch; the blocks along x take turns at them. The last block to finish
// merges the splits with the new token, whose key and value never make a round trip through the cache.
//
// A warp reads a whole page at a time, in 16-byte loads that go straight into mma fragments: a dot product
// does not care in which order a lane holds the dims. The scores are Q K^T, with heads as rows. That leaves
// them in the layout of the right operand of V^T P^T, where the 8 heads fill the narrow side of the mma.
//
// A draft reads the keys of the tokens before it in the same step. So a step with drafts has a launch before
// this one, of the same kernel with `only_stores`: the same instructions give the cache the same bits.
#include "attention.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS;
constexpr int HEADS = 8;
constexpr int MERGED_AT_ONCE = 16;  // splits whose loads are in flight together

// The new token: the tile's queries, then its key and value. The padding keeps two rows in different banks.
constexpr int NEW_KEY = HEADS, NEW_VALUE = HEADS + 1;
using NewHeads = act[NEW_VALUE + 1][DIM + 32];

// A warp's running softmax. Lane (g, t) has `peak` and its share of `total` for head g, and in sum[j][w]
// dims 64j + 8g + 2w and the next one, each for heads 2t and 2t + 1.
struct Softmax {
    float peak = NO_SCORE, total = 0;
    float sum[DIM / 64][4][4] = {};
};

// Add the entries `first` to `last` of a page.
DEVICE void add_page(Softmax& softmax, const NewHeads& fresh, const cached* keys, const cached* values,
                     int first, int last, float scale) {
    const int g = lane_id() / 4, t = lane_id() % 4;
    const auto entry = [&](int i) { return 2 * t + i % 2 + i / 2 * 8; };  // of this lane's scores and values
    TwoPieces k[DIM / 32], v[DIM / 64][2];
    UNROLL for (int j = 0; j < DIM / 32; j++) k[j].load(keys, g, 8 * t + 32 * j, first, last);
    UNROLL for (int j = 0; j < DIM / 64; j++)
        UNROLL for (int i = 0; i < 2; i++) v[j][i].load(values, entry(i), 8 * g + 64 * j, first, last);
    __syncwarp();  // or the assembler saves registers by loading the values later, and waits for memory twice

    float dots[2][4] = {};
    UNROLL for (int j = 0; j < DIM / 32; j++) {
        const uint4 q = load16(&fresh[g][8 * t + 32 * j]);
        UNROLL for (int n = 0; n < 2; n++) {
            const uint4 key = k[j][n];
            mma(dots[n], {q.x, 0, q.y, 0}, key.x, key.y);
            mma(dots[n], {q.z, 0, q.w, 0}, key.z, key.w);
        }
    }

    float p[4], peak = softmax.peak;
    UNROLL for (int i = 0; i < 4; i++) {
        p[i] = first <= entry(i) && entry(i) <= last ? dots[i / 2][i % 2] * scale : -INFINITY;
        peak = max(peak, p[i]);
    }
    peak = warp_max<4>(peak);
    UNROLL for (int i = 0; i < 4; i++) p[i] = power_of_2(p[i] - peak);
    const float fade = power_of_2(softmax.peak - peak);
    softmax.peak = peak;
    softmax.total = softmax.total * fade + (p[0] + p[1] + p[2] + p[3]);

    const float fades[] = {__shfl_sync(ALL_LANES, fade, 8 * t), __shfl_sync(ALL_LANES, fade, 8 * t + 4)};
    const u32 early = pack2(p[0], p[1]), late = pack2(p[2], p[3]);
    UNROLL for (int j = 0; j < DIM / 64; j++)
        UNROLL for (int w = 0; w < 4; w++) {
            u32 a[4];  // pairs of dims become pairs of entries
            UNROLL for (int i = 0; i < 4; i++) {
                a[i] = __byte_perm(word(v[j][0][i / 2], w), word(v[j][1][i / 2], w), i % 2 ? 0x7632 : 0x5410);
                softmax.sum[j][w][i] *= fades[i % 2];
            }
            mma(softmax.sum[j][w], a, early, late);
        }
}

// Join the warps, and write each head's mean value [HEADS, DIM] and the log of its total weight [HEADS].
DEVICE void store_split(const Softmax& softmax, act* means, float* log_weights) {
    __shared__ float4 sums[WARPS][DIM / 64][4][32];  // in the lanes' own order, so no bank is hit twice
    __shared__ float peaks[WARPS][HEADS], totals[WARPS][HEADS];
    const int lane = lane_id(), warp = warp_id(), g = lane / 4, t = lane % 4;
    const float total = warp_sum<4>(softmax.total);
    __syncthreads();  // the split before may still be in use
    if (t == 0) peaks[warp][g] = softmax.peak, totals[warp][g] = total;
    UNROLL for (int j = 0; j < DIM / 64; j++)
        UNROLL for (int w = 0; w < 4; w++) {
            const float* c = softmax.sum[j][w];
            sums[warp][j][w][lane] = {c[0], c[1], c[2], c[3]};
        }
    __syncthreads();
    if (warp >= DIM / 64) return;  // warp j joins the dims from 64j on

    float peak[2] = {NO_SCORE, NO_SCORE}, weight[2] = {}, y[2][8] = {};
    UNROLL for (int from = 0; from < WARPS; from++)
        UNROLL for (int h = 0; h < 2; h++) peak[h] = max(peak[h], peaks[from][2 * t + h]);
    ROLLED for (int from = 0; from < WARPS; from++) {
        float fade[2];
        UNROLL for (int h = 0; h < 2; h++) {
            fade[h] = power_of_2(peaks[from][2 * t + h] - peak[h]);
            weight[h] += fade[h] * totals[from][2 * t + h];
        }
        UNROLL for (int w = 0; w < 4; w++) {
            const float4 c = sums[from][warp][w][lane];
            y[0][2 * w] += fade[0] * c.x, y[0][2 * w + 1] += fade[0] * c.z;
            y[1][2 * w] += fade[1] * c.y, y[1][2 * w + 1] += fade[1] * c.w;
        }
    }
    UNROLL for (int h = 0; h < 2; h++) {
        UNROLL for (int i = 0; i < 8; i++) y[h][i] *= __fdividef(1, weight[h]);
        __stcg(reinterpret_cast<uint4*>(means + (2 * t + h) * DIM + 64 * warp + 8 * g), pack8(y[h]));
    }
    if (threadIdx.x < 4)
        UNROLL for (int h = 0; h < 2; h++) log_weights[2 * t + h] = peak[h] + __log2f(weight[h]);
}

// 8 dims of one head's result, from the new token and the splits. The whole warp must call it.
DEVICE void merge(float (&y)[8], const NewHeads& fresh, int head, int dim, const act* means,
                  const float* log_weights, int splits, float scale, float v_scale) {
    float q[8], k[8], dot = 0;
    load8(q, &fresh[head][dim]);
    load8(k, &fresh[NEW_KEY][dim]);
    load8(y, &fresh[NEW_VALUE][dim]);
    UNROLL for (int i = 0; i < 8; i++) dot += q[i] * k[i];
    float peak = warp_sum<LANES>(dot) * scale, total = 1;
    ROLLED for (int first = 0; first < splits; first += MERGED_AT_ONCE) {
        uint4 mean[MERGED_AT_ONCE] = {};
        float log_weight[MERGED_AT_ONCE];
        const float before = peak;
        UNROLL for (int s = 0; s < MERGED_AT_ONCE; s++) {
            const int at = (first + s) * HEADS + head;
            log_weight[s] = first + s < splits ? __ldcg(log_weights + at) : -INFINITY;
            if (first + s < splits) mean[s] = __ldcg(reinterpret_cast<const uint4*>(means + at * DIM + dim));
        }
        UNROLL for (int s = 0; s < MERGED_AT_ONCE; s++) peak = max(peak, log_weight[s]);
        const float fade = power_of_2(before - peak);
        total *= fade;
        UNROLL for (int i = 0; i < 8; i++) y[i] *= fade;
        UNROLL for (int s = 0; s < MERGED_AT_ONCE; s++) {
            const float weight = power_of_2(log_weight[s] - peak);
            float x[8];
            unpack8(x, mean[s]);
            total += weight;
            UNROLL for (int i = 0; i < 8; i++) y[i] += weight * x[i];
        }
    }
    UNROLL for (int i = 0; i < 8; i++) y[i] *= __fdividef(v_scale, total);
}

KERNEL(THREADS, 2) attention_decode(
    act* out, const act* qkv, int stride, cached* cache, Attention layer, Factors factors, Batch batch,
    act* means,  // [sequences, gridDim.y, max_splits, HEADS, DIM]
    float* log_weights,  // the same without DIM
    int max_splits, int split_pages, u32* counters, bool only_stores) {
    __shared__ __align__(16) NewHeads fresh;
    wait_for_inputs();
    const int token = blockIdx.z, position = batch.positions[token];
    const int heads = layer.heads, kv_heads = layer.kv_heads;
    const int* page_table = batch.pages_of(token);
    const int oldest = first_seen(position, layer), first_page = oldest / PAGE;
    const int pages = oldest < position && !only_stores ? ceil_div(position, PAGE) - first_page : 0;
    const int splits = min(ceil_div(pages, split_pages), max_splits), blocks = min(max(splits, 1), gridDim.x);
    if (blockIdx.x >= blocks) return;
    const auto start_of = [&](u32 split) -> int { return first_page + split * pages / max(splits, 1); };

    const int group = heads / kv_heads, tiles = ceil_div(group, HEADS);
    const int kv_head = blockIdx.y / tiles, tile = blockIdx.y % tiles;
    const int first_head = kv_head * group + tile * HEADS, tile_heads = min(HEADS, group - tile * HEADS);
    const int slot = threadIdx.x / LANES, dim = threadIdx.x % LANES * 8;
    const int task = token * gridDim.y + blockIdx.y;
    qkv += (i64)token * stride + dim;
    // An index, not two pointers: at DIM 256 the loop over pages has no register to spare.
    const auto first_of = [&](int split) -> i64 { return (task * max_splits + split) * HEADS; };

    // A warp looks up its next page well ahead, so that reading one waits for memory once, not twice.
    const auto look_up = [&](int page) { return page_table[min(page, position / PAGE)]; };
    int next = look_up(start_of(blockIdx.x) + warp_id());

    constexpr int SLOTS = THREADS / LANES, ROUNDS = ceil_div(NEW_VALUE + 1, SLOTS);
    uint4 raw[ROUNDS];
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        const int i = round * SLOTS + slot;  // a short tile repeats its last head
        const int query = first_head + min(i, tile_heads - 1), key = heads + kv_head;
        raw[round] = load16(qkv + (i < NEW_KEY ? query : i == NEW_KEY ? key : key + kv_heads) * DIM);
    }
    const HeadTransform transform(layer, factors, batch, token, position, dim);
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        const int i = round * SLOTS + slot;
        const uint4 prepared = transform(raw[round], i < NEW_KEY ? QUERY : i == NEW_KEY ? KEY : VALUE);
        if (i <= NEW_VALUE) store16(&fresh[i][dim], prepared);
    }
    __syncthreads();

    ROLLED for (int split = blockIdx.x; split < splits; split += gridDim.x) {
        const int start = start_of(split), end = start_of(split + 1);
        Softmax softmax;
        ROLLED for (int page = start + warp_id(); page < end; page += WARPS) {
            const cached* keys = cache + key_offset(next, kv_head, kv_heads);
            next = look_up(page + WARPS);
            add_page(softmax, fresh, keys, keys + value_offset(kv_heads), oldest - page * PAGE,
                     position - 1 - page * PAGE, factors.score);
        }
        next = look_up(start_of(split + gridDim.x) + warp_id());
        store_split(softmax, means + first_of(split) * DIM, log_weights + first_of(split));
    }
    const int new_page = page_table[position / PAGE];
    if (!is_last_block(counters + task, blocks)) return;

    if (tile == 0 && slot < 2 && new_page != NULL_PAGE) {  // padding tokens would race for the null page
        cached* page = cache + key_offset(new_page, kv_head, kv_heads) + slot * value_offset(kv_heads);
        store_piece(page, (u32)position % PAGE, dim, load16(&fresh[NEW_KEY + slot][dim]));
    }
    if (only_stores) return;
    means += first_of(0) * DIM, log_weights += first_of(0);
    ROLLED for (int first = 0; first < tile_heads; first += SLOTS) {
        const int i = min(first + slot, tile_heads - 1), head = first_head + i;
        float y[8];
        merge(y, fresh, i, dim, means, log_weights, splits, factors.score, layer.v_scale);
        if (layer.gated) apply_gate(y, qkv + (heads + 2 * kv_heads + head) * DIM);
        if (first + slot < tile_heads) store8(out + ((i64)token * heads + head) * DIM + dim, y);
    }
}
