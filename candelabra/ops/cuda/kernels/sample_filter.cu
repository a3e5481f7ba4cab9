// Sampling, second launch: find how deep the filters let a token lie, and report the likeliest tokens.
#include "sample.cuh"

// The best token of this thread's segment: `top` is its depth, or NaN if there is no such segment.
struct SegmentTop {
    float top;

    template <class Visit> DEVICE void for_each(float limit, Visit visit) const {
        if (top <= limit) visit(top);
    }
};

// All tokens. A warp goes through those of its segments that reach within the limit.
struct AllTokens {
    Depths depths;
    float top;

    template <class Visit> DEVICE void for_each(float limit, Visit visit) const {
        ROLLED for (u32 lanes = __ballot_sync(ALL_LANES, top <= limit); lanes; lanes &= lanes - 1) {
            float depth[HELD];
            depths.load(depth, segment_of(__ffs(lanes) - 1));
            UNROLL for (int i = 0; i < HELD; i++)
                if (depth[i] <= limit) visit(depth[i]);
        }
    }
};

__shared__ uint2 bins[FILTER_THREADS];  // two for each thread
__shared__ u32 of_warp[32];
__shared__ uint2 found;  // the bin that reaches the target, and the weight before it

// The least depth down to which the tokens' weights add up to `target`, or `limit` if they never do.
// A depth is never negative, so its bits order like its value: three histograms each settle 10 or 11 of them.
// The weights are integers, so the order of the atomic additions does not matter.
template <class Tokens, class Weigh>
DEVICE float find_depth(float limit, u32 target, const Tokens& tokens, Weigh weigh) {
    u32 bits = 0;
    ROLLED for (int shift = 20; shift >= 0; shift -= 10) {
        bins[threadIdx.x] = {};
        __syncthreads();
        tokens.for_each(limit, [&](float depth) {
            const u32 bin = (__float_as_uint(depth) - bits) >> shift;
            if (bin < 2 * FILTER_THREADS) atomicAdd(&bins[0].x + bin, weigh(depth));
        });
        __syncthreads();
        const uint2 own = bins[threadIdx.x];
        u32 through = own.x + own.y;
        UNROLL for (int step = 1; step < 32; step *= 2) {
            const u32 earlier = __shfl_up_sync(ALL_LANES, through, step);
            if (lane_id() >= step) through += earlier;
        }
        if (lane_id() == 31) of_warp[warp_id()] = through;
        __syncthreads();
        through += warp_sum(lane_id() < warp_id() ? of_warp[lane_id()] : 0);
        const u32 before = through - own.x - own.y;
        const bool crosses = before < target && target <= through, second = before + own.x < target;
        if (crosses) found = {2 * threadIdx.x + second, second ? before + own.x : before};
        if (!__syncthreads_or(crosses)) break;
        bits += found.x << shift;
        target -= found.y;
        limit = min(limit, __uint_as_float(bits + (1 << shift) - 1));
    }
    return limit;
}

// The limit that the filters leave. `weight` is that of this thread's segment, relative to its top.
DEVICE float apply_filters(const AllTokens& all, float weight, int vocab, const Floats& settings, i64 top_k) {
    float limit = settings.min_p_depth();
    if (0 < top_k && top_k < vocab) {
        const auto one = [](float) { return 1u; };
        limit = find_depth(limit, top_k, SegmentTop{all.top}, one);  // a cheap bound: k segments reach it
        limit = find_depth(limit, top_k, all, one);
    }
    if (settings.top_p < 1) {
        float total = 0;
        if (limit < INFINITY) all.for_each(limit, [&](float depth) { total += __expf(-depth); });
        else if (all.top <= limit) total = weight * __expf(-all.top);
        total = block_sum<FILTER_THREADS>(total);
        // Even a whole vocabulary of tokens this deep would weigh less than top-p leaves out.
        limit = min(limit, 1 - __logf((1 - settings.top_p) * total / vocab));
        const float unit = 0x1p31f / total;
        const u32 target = max(__float2uint_ru(settings.top_p * 0x1p31f), 1u);
        const auto share = [&](float depth) { return __float2uint_rn(__expf(-depth) * unit); };
        limit = find_depth(limit, target, all, share);
    }
    return limit;
}

// One block a pick.
KERNEL(FILTER_THREADS) sample_filter(Workspace work, SamplingTables tables, Picks picks, Verdict* verdicts) {
    wait_for_inputs();
    const Pick pick(tables, picks, blockIdx.x);
    if (pick.is_skipped()) return;
    const int vocab = tables.vocab;
    const Summary own = work.own_summary(pick.index);

    Verdict verdict = {add_segments(own, pick.wants_logprobs())};
    if (verdict.raw.is_finite() && pick.samples()) {
        verdict.peak = __fadd_rn(block_max<FILTER_THREADS>(own.peak), 0);  // so that no depth is -0
        if (!pick.settings.is_greedy()) {  // else the limit of 0 leaves the largest logits
            const Depths below{work.adjusted_of(pick.index), verdict.peak, pick.settings.temperature};
            const float top = segment_of(lane_id()) < work.segments() ? below.of(own.peak) : NOT_A_NUMBER;
            verdict.limit = apply_filters({below, top}, own.weight, vocab, pick.settings, pick.options.top_k);
        }
    }
    if (threadIdx.x == 0) verdicts[pick.index] = verdict;
    if (!verdict.raw.is_finite()) return;

    const int alternatives = min((int)pick.options.alternatives, vocab);
    find_likeliest(work.raw(pick.index, gridDim.x), own.raw_best, alternatives, [&](int place, u64 rank) {
        picks.tokens[pick.index * ANSWERS + 1 + place] = token_of(rank);
        picks.logprobs[pick.index * ANSWERS + 1 + place] = verdict.raw.logprob(logit_of(rank));
    });
}
