// Sampling, first launch: apply biases, penalties and masks, and summarise each segment.
#include "sample.cuh"

DEVICE float penalise(float x, int seen, const Floats& settings) {
    if (seen) x = x > 0 ? x / settings.repetition : __fmul_rn(x, settings.repetition);
    const float penalty = __fmul_rn(settings.frequency, seen / 2) + (seen >= 2 ? settings.presence : 0);
    return min(max(x, -1e37f), 1e37f) - penalty;
}

// The grid is (segments / WARPS, picks).
KERNEL(THREADS) sample_survey(Workspace work, SamplingTables tables, Picks picks) {
    __shared__ float bias[WARPS * SEGMENT];
    wait_for_inputs();
    const int pick = blockIdx.y, vocab = tables.vocab, segments = ceil_div(vocab, SEGMENT);
    const int segment = blockIdx.x * WARPS + warp_id();
    float x[HELD];
    work.raw(pick, gridDim.y, vocab).load(x, segment);
    const i64 row = picks.rows[pick];
    const Floats settings = tables.floats[row];
    const bool samples = picks.targets[pick] < 0;
    const bool is_masked = picks.masked && picks.masked[pick];
    const int biases = samples ? tables.ints[row].biases : 0;
    if (biases) {
        UNROLL for (int i = 0; i < HELD; i++) bias[i * THREADS + threadIdx.x] = 0;
        __syncthreads();
        ROLLED for (int i = threadIdx.x; i < biases; i += THREADS) {
            const u32 at = tables.bias_tokens[row * MAX_LOGIT_BIAS + i] - blockIdx.x * WARPS * SEGMENT;
            if (at < WARPS * SEGMENT) bias[at] = tables.bias_values[row * MAX_LOGIT_BIAS + i];
        }
        __syncthreads();
    }
    if (segment >= segments) return;

    Summary summary = {best_under(~0ull, x, segment)};
    UNROLL for (int i = 0; i < HELD; i++) {
        summary.raw_weight += __expf(x[i] - logit_of(summary.raw_best));
        if (held_token(segment, i) < vocab) summary.raw_weight += 0 * x[i];
    }
    summary.raw_weight = warp_sum(summary.raw_weight);

    if (samples) {
        if (biases)
            UNROLL for (int i = 0; i < HELD; i++) x[i] += bias[held_token(warp_id(), i)];
        if (settings.penalises()) {
            int counts[HELD];
            UNROLL for (int i = 0; i < HELD; i++)
                counts[i] = tables.seen[row * vocab + min(held_token(segment, i), vocab - 1)];
            ROLLED for (int back = 0; picks.depths && back < picks.depths[pick]; back++) {
                const int draft = tables.known(picks.drafts[pick - back], row);
                UNROLL for (int i = 0; i < HELD; i++) counts[i] += held_token(segment, i) == draft ? 2 : 0;
            }
            UNROLL for (int i = 0; i < HELD; i++)
                if (held_token(segment, i) < vocab) x[i] = penalise(x[i], counts[i], settings);
        }
        if (is_masked)
            UNROLL for (int i = 0; i < HELD; i += 4) {
                const int token = held_token(segment, i);
                const u32* mask = picks.masks + pick * picks.mask_words;
                const u32 bits = token < vocab ? mask[token / 32] >> token % 32 : 0;
                UNROLL for (int j = 0; j < 4; j++) x[i + j] = bits >> j & 1 ? x[i + j] : -INFINITY;
            }
        float* adjusted = work.adjusted_of(pick, segments);
        UNROLL for (int i = 0; i < HELD; i += 4) {
            const float4 run = {x[i], x[i + 1], x[i + 2], x[i + 3]};
            *reinterpret_cast<float4*>(adjusted + held_token(segment, i)) = run;
        }

        summary.peak = x[0];
        UNROLL for (int i = 1; i < HELD; i++) summary.peak = max(summary.peak, x[i]);
        summary.peak = warp_max(summary.peak);
        const float sharpness = min(1 / settings.temperature, 1e38f);
        UNROLL for (int i = 0; i < HELD; i++) summary.weight += __expf((x[i] - summary.peak) * sharpness);
        summary.weight = summary.peak == -INFINITY ? 0 : warp_sum(summary.weight);  // all may be masked
    }
    if (lane_id() == 0) work.summaries[pick].put(segment, summary);
}
