// Find a rank's candidates among the segments that the survey has summarised. See candidates.cuh.
// With the define DRAWS, the rank is alone, and samples from them at once.
#include "candidates.cuh"

constexpr int LISTED = FILTER_THREADS / 4;  // the most logits that `kth_largest` compares
constexpr float LOWEST = -0x1.fffffep127f;  // only masked tokens lie below it
static_assert(MAX_CANDIDATES <= 64, "`first_bound` makes at most 128 groups");
static_assert(HELD <= 32, "a lane keeps a bit for each of its tokens");

__shared__ float listed_logits[LISTED];
__shared__ int listed_tokens[LISTED];

// Of the first `count` listed logits, which are at least k. Four threads count those above each one.
// The whole block must call it. It ends with a barrier, and needs one before it.
DEVICE float kth_largest(int count, int k) {
    __shared__ float found;
    const int own = threadIdx.x / 4;
    const float logit = own < count ? listed_logits[own] : 0;
    int above = 0;
    if (own < count)
        _Pragma("unroll 4") for (int other = threadIdx.x % 4; other < count; other += 4)
            above += listed_logits[other] > logit || (listed_logits[other] == logit && other < own);
    if (warp_sum<4>(above) == k - 1 && own < count) found = logit;
    __syncthreads();
    return found;
}

// The tokens that a thread has met at the bound. The luckiest is the one that would win among them.
struct Ties {
    int count, luckiest;
    u64 luck;

    DEVICE void add(int token, const Pick& pick) {
        const Gumbel noise(pick.options.seed, pick.position);
        const u64 its_luck = pick.settings.is_greedy() ? ~(u64)token : noise.bits(token);
        if (!count++ || its_luck > luck) luckiest = token, luck = its_luck;
    }
};

// A logit that at least k tokens reach, and not many more: the k-th largest peak of 2 k or more groups of
// segments. Likely tokens tend to have near ids, so neighbouring segments are in different groups.
// `peak` is that of this thread's segment. The whole block must call it, and it ends with a barrier.
DEVICE float first_bound(float peak, int k) {
    const int groups_in_warp = k <= 16 ? 1 : k <= 32 ? 2 : 4;  // in each of the 32 warps
    UNROLL for (int step = 16; step; step /= 2)
        if (step >= groups_in_warp) peak = max(peak, __shfl_xor_sync(ALL_LANES, peak, step));
    if (lane_id() < groups_in_warp) listed_logits[warp_id() * groups_in_warp + lane_id()] = peak;
    __syncthreads();
    return max(kth_largest(32 * groups_in_warp, k), LOWEST);
}

// Fills k places of `out`: with the tokens above the k-th best, and with one for all that equal it. `peak` is
// that of this thread's segment. The whole block must call it.
//
// It lists the tokens above a bound. While those are k or more, the k-th best of them becomes the bound. If
// the list has held them all, as it nearly always does, the second round is the last.
DEVICE void find_best(Candidates& out, const Workspace& work, const Pick& pick, float peak) {
    __shared__ int segments[FILTER_THREADS], segment_count, ever_listed, tie_count;
    __shared__ u64 most_luck;
    const int k = top_k_of(pick);
    const float* raw = work.raw(pick.index, gridDim.x).data;
    const Logits adjusted = work.own_tokens(pick.adjusts_logits() ? work.adjusted_of(pick.index) : raw);

    if (threadIdx.x == 0) segment_count = ever_listed = tie_count = most_luck = 0;
    float bound = first_bound(peak, k);
    if (peak >= bound) segments[atomicAdd(&segment_count, 1)] = segment_of(lane_id());
    __syncthreads();

    Ties ties;
    int above;  // the bound
    ROLLED for (int listed_before = 0;; listed_before += above) {
        ties = {};
        ROLLED for (int next = warp_id(); next < segment_count; next += FILTER_THREADS / 32) {
            const int segment = segments[next];
            float x[HELD];
            adjusted.load(x, segment);
            u32 reaching = 0;  // a bit for each of x
            UNROLL for (int i = 0; i < HELD; i++) reaching |= (x[i] >= bound) << i;
            ROLLED for (; reaching; reaching &= reaching - 1) {
                const int at = held_token(segment, __ffs(reaching) - 1), token = work.first_token + at;
                const float logit = adjusted.data[at];
                if (logit == bound) {
                    ties.add(token, pick);
                } else if (const int place = atomicAdd(&ever_listed, 1) - listed_before; place < LISTED) {
                    listed_logits[place] = logit, listed_tokens[place] = token;
                }
            }
        }
        __syncthreads();
        above = ever_listed - listed_before;
        if (above < k) break;
        bound = kth_largest(min(above, LISTED), k);
    }
    if (ties.count) atomicAdd(&tie_count, ties.count), atomicMax(&most_luck, ties.luck);
    __syncthreads();

    const auto put = [&](int place, int token, int count, float logit) {
        out.tokens[place] = token, out.counts[place] = count, out.adjusted[place] = logit;
        out.raw[place] = count && pick.wants_logprobs() ? raw[token - work.first_token] : 0;
    };
    const int place = threadIdx.x, last = k - 1;  // which is kept for the ties
    if (place < above) put(place, listed_tokens[place], 1, listed_logits[place]);
    else if (place < last || (place == last && !tie_count)) put(place, 0, 0, -INFINITY);
    if (ties.count && ties.luck == most_luck) put(last, ties.luckiest, tie_count, bound);
}

// The whole block must call it.
DEVICE void find(Candidates& out, const Workspace& work, const Pick& pick, const Summary& own) {
    const RawTotal total = add_segments(own, pick.wants_logprobs());
    if (threadIdx.x == 0) out.raw_total = total;
    if (!total.is_finite()) return;

    const Logits raw = work.own_tokens(work.raw(pick.index, gridDim.x).data);
    if (pick.samples()) {
        find_best(out, work, pick, own.peak);
    } else if (threadIdx.x == 0) {
        const int at = pick.target - work.first_token;
        out.target_raw = 0 <= at && at < raw.count ? *raw.at(at) : -INFINITY;
    }
    find_likeliest(raw, own.raw_best, pick.options.alternatives, [&](int place, u64 rank) {
        out.alternatives[place] = rank_of(logit_of(rank), work.first_token + token_of(rank));
    });
}

// One block a pick, and a thread for each segment.
KERNEL(FILTER_THREADS, 1) find_candidates(
    Candidates* out,  // [picks], unless it DRAWS
    Workspace work, SamplingTables tables, Picks picks, u32* counters) {
    wait_for_inputs();
    const Pick pick(tables, picks, blockIdx.x);
    if (pick.is_skipped()) return;
    const Summary own = work.own_summary(pick.index);
#if DRAWS
    __shared__ Candidates found;
    find(found, work, pick, own);
    __syncthreads();
    if (threadIdx.x >= DRAW_THREADS) return;  // a barrier does not wait for warps that have left
    draw(AllRanks<1>{&found}, tables, picks, gridDim.x, pick, counters);
#else
    find(out[pick.index], work, pick, own);
#endif
}
