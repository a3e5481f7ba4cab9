// Sampling, third launch: add the noise to the tokens that passed the filters, and pick the largest.
#include "gumbel.cuh"
#include "sample.cuh"

constexpr int ANSWERS = 1 + MAX_LOGPROBS;  // of a pick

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

// The grid is (segments / WARPS, picks). The last block of a pick to finish writes its answer, and the last
// of a token and its drafts to get that far accepts or rejects them.
KERNEL(THREADS) sample_draw(
    Workspace work, SamplingTables tables, Picks picks,
    float* estimates,  // [picks, segments]
    u32* counters) {
    wait_for_inputs();
    const int pick = blockIdx.y, vocab = tables.vocab, segments = ceil_div(vocab, SEGMENT);
    const int segment = blockIdx.x * WARPS + warp_id();
    const i64 row = picks.rows[pick];
    const Floats settings = tables.floats[row];
    const Verdict verdict = work.verdicts[pick];
    const int own_depth = picks.depths ? picks.depths[pick] : 0;
    const bool samples = picks.targets[pick] < 0;
    int token = isnan(verdict.log_total) ? -1 : picks.targets[pick];

    if (samples && !isnan(verdict.log_total)) {
        const bool is_noisy = settings.temperature != 0;
        const float temperature = is_noisy ? settings.temperature : 1;
        const Depths below{work.adjusted_of(pick, segments), verdict.peak, temperature};
        const Race race{below, verdict.limit, is_noisy, Gumbel(tables.ints[row].seed, picks.positions[pick])};
        estimates += pick * segments;
        if (segment < segments) {
            float best = -INFINITY;
            if (below.of(work.summaries[pick][segment].peak) <= race.limit) {
                float depth[HELD];
                below.load(depth, segment);
                UNROLL for (int i = 0; i < HELD; i++)
                    best = max(best, race.estimate(depth[i], held_token(segment, i)));
                best = warp_max(best);
            }
            if (lane_id() == 0) estimates[segment] = best;
        }
        if (!is_last_block(counters + pick, gridDim.x)) return;
        token = race.judge(estimates, segments);
    } else if (blockIdx.x) {
        return;
    }
    if (threadIdx.x == 0) {
        picks.tokens[pick * ANSWERS] = token;
        const RawLogits raw = work.raw(pick, gridDim.y, vocab);
        if (token >= 0 && tables.ints[row].alternatives >= 0)
            picks.logprobs[pick * ANSWERS] = verdict.logprob(*raw.at(token));
    }
    if (!samples || row == NULL_ROW) return;  // padding would race for the null row
    const int first = pick - own_depth, count = 1 + count_drafts(picks.depths, first, gridDim.y);
    if (count > 1 && !is_last_block(counters + gridDim.y + first, count)) return;
    if (warp_id()) return;

    const int depth = lane_id(), at = first + depth;  // a lane for each pick
    const bool exists = depth < count, is_draft = exists && depth;
    if (exists && at != pick) token = __ldcg(picks.tokens + at * ANSWERS);
    const int draft = is_draft ? tables.known(picks.drafts[at], row) : 0;
    const int before = __shfl_up_sync(ALL_LANES, token, 1);
    const int reached = __ffs(__ballot_sync(ALL_LANES, !exists || (is_draft && before != draft))) - 1;
    const int kept = __popc(__ballot_sync(ALL_LANES, depth < reached && token >= 0));
    if (exists && depth >= reached) picks.tokens[at * ANSWERS] = REJECTED;
    if (depth < kept && settings.penalises()) atomicAdd(tables.seen + row * vocab + token, 2);
    if (depth != kept - 1) return;
    tables.last_tokens[row] = token;
    if (tables.accepted) tables.accepted[row] = depth;
}

// The grid is the lines of values [lines, count].
KERNEL(THREADS) add_accepted(int* values, int count, const int* rows, const int* accepted) {
    wait_for_inputs();
    ROLLED for (int i = threadIdx.x; i < count; i += THREADS)
        values[blockIdx.x * count + i] += accepted[rows[i]];
}
