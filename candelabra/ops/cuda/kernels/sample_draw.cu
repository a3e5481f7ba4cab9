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
    SAMPLE_PARAMETERS, const Verdict* verdicts, int* tokens, float* logprobs, const int* positions, int* seen,
    int* last_tokens,
    float* estimates,  // [picks, segments]
    u32* counters) {
    const int pick = blockIdx.y, segments = ceil_div(vocab, SEGMENT);
    const int segment = blockIdx.x * WARPS + warp_id();
    const i64 row = rows[pick];
    const Floats settings = floats[row];
    const Verdict verdict = verdicts[pick];
    int token = isnan(verdict.log_total) ? -1 : targets[pick];

    if (token < 0 && !isnan(verdict.log_total)) {
        const bool is_noisy = settings.temperature != 0;
        adjusted += (i64)pick * segments * SEGMENT;
        const Depths depths{adjusted, verdict.peak, is_noisy ? settings.temperature : 1};
        const Race race{depths, verdict.limit, is_noisy, Gumbel(ints[row].seed, positions[pick])};
        estimates += pick * segments;
        if (segment < segments) {
            float best = -INFINITY;
            if (depths.of(summaries[pick][segment].peak) <= race.limit) {
                float depth[HELD];
                depths.load(depth, segment);
                UNROLL for (int i = 0; i < HELD; i++)
                    best = max(best, race.estimate(depth[i], held_token(segment, i)));
                best = warp_max(best);
            }
            if (lane_id() == 0) estimates[segment] = best;
        }
        if (!is_last_block(counters + pick, gridDim.x)) return;
        token = race.judge(estimates, segments);
        if (threadIdx.x == 0 && token >= 0 && row != NULL_ROW) {  // padding would race for the null row
            last_tokens[row] = token;
            if (settings.penalises()) seen[row * vocab + token] += 2;
        }
    } else if (blockIdx.x) {
        return;
    }
    if (threadIdx.x) return;
    tokens[pick * (1 + MAX_LOGPROBS)] = token;
    if (token < 0 || ints[row].alternatives < 0) return;
    const RawLogits raw{logits + (i64)pick * shard, (int)gridDim.y, shard, vocab};
    logprobs[pick * (1 + MAX_LOGPROBS)] = verdict.logprob(*raw.at(token));
}
