// Sampling, third launch: add the noise to the tokens that passed the filters, and pick the largest.
#include "gumbel.cuh"
#include "sample.cuh"

// The race for the largest noise - depth. It is run in fp32, and only a close finish is judged in fp64.
struct Race {
    Depths depths;
    float limit;
    bool is_noisy;
    Gumbel noise;

    DEVICE float estimate(float depth, int token) const {
        return depth <= limit ? (is_noisy ? noise.estimate(token) : 0) - depth : -INFINITY;
    }

    // The winner, given each segment's best estimate. The whole block must call it.
    DEVICE int judge(const float* estimates, int segments) const {
        float own[FILTER_THREADS / THREADS], bar = -INFINITY;
        UNROLL for (int i = 0; i < FILTER_THREADS / THREADS; i++) {
            const int segment = i * THREADS + threadIdx.x;
            own[i] = segment < segments ? __ldcg(estimates + segment) : -INFINITY;
            bar = max(bar, own[i]);
        }
        bar = block_max<THREADS>(bar) - 2 * Gumbel::ERROR;
        __shared__ int close[FILTER_THREADS], count;
        if (threadIdx.x == 0) count = 0;
        __syncthreads();
        UNROLL for (int i = 0; i < FILTER_THREADS / THREADS; i++)
            if (own[i] > bar) close[atomicAdd(&count, 1)] = i * THREADS + threadIdx.x;
        __syncthreads();

        double best = -INFINITY;
        u32 winner = ~0u;
        ROLLED for (int i = threadIdx.x; i < count * SEGMENT; i += THREADS) {
            const int token = close[i / SEGMENT] * SEGMENT + i % SEGMENT;
            const float depth = depths.of(depths.adjusted[token]);
            if (estimate(depth, token) <= bar) continue;
            const double score = (is_noisy ? noise.exact(token) : 0) - depth;
            if (score > best || (score == best && token < winner)) best = score, winner = token;
        }
        return ~block_max<THREADS>(best == block_max<THREADS>(best) ? ~winner : 0);
    }
};

// The grid is (segments / WARPS, picks). The last block of a pick to finish writes its answer.
KERNEL(THREADS) sample_draw(
    Workspace work, SamplingTables tables, Picks picks,
    const Verdict* verdicts,  // [picks]
    float* estimates,         // [picks, segments]
    u32* counters) {          // [2, picks]
    wait_for_inputs();
    const Pick pick(tables, picks, blockIdx.y);
    if (pick.is_skipped()) return;
    const int segments = work.segments(), segment = blockIdx.x * WARPS + warp_id();
    const Verdict verdict = verdicts[pick.index];
    int token = verdict.raw.is_finite() ? pick.target : -1;

    if (pick.samples() && verdict.raw.is_finite()) {
        const bool is_noisy = !pick.settings.is_greedy();
        const Depths below{work.adjusted_of(pick.index), verdict.peak, pick.settings.divisor()};
        const Race race{below, verdict.limit, is_noisy, Gumbel(pick.options.seed, pick.position)};
        estimates += pick.index * segments;
        if (segment < segments) {
            float best = -INFINITY;
            if (below.of(work.summaries[pick.index][segment].peak) <= race.limit) {
                float depth[HELD];
                below.load(depth, segment);
                UNROLL for (int i = 0; i < HELD; i++)
                    best = max(best, race.estimate(depth[i], held_token(segment, i)));
                best = warp_max(best);
            }
            if (lane_id() == 0) estimates[segment] = best;
        }
        if (!is_last_block(counters + pick.index, gridDim.x)) return;
        token = race.judge(estimates, segments);
    } else if (blockIdx.x) {
        return;
    }
    if (threadIdx.x == 0) {
        picks.tokens[pick.index * ANSWERS] = token;
        const Logits raw = work.raw(pick.index, gridDim.y);
        if (token >= 0 && pick.wants_logprobs())
            picks.logprobs[pick.index * ANSWERS] = verdict.raw.logprob(*raw.at(token));
    }
    settle(tables, picks, gridDim.y, pick, token, counters + gridDim.y);
}

// The grid is the lines of values [lines, count].
KERNEL(THREADS) add_accepted(int* values, int count, const int* rows, const int* accepted) {
    wait_for_inputs();
    ROLLED for (int i = threadIdx.x; i < count; i += THREADS)
        values[blockIdx.x * count + i] += accepted[rows[i]];
}
