// Sampling, first launch: apply biases, penalties and masks, and summarise each segment.
#include "sample.cuh"

DEVICE float penalise(float x, int seen, const Floats& settings) {
    if (seen) x = x > 0 ? x / settings.repetition : __fmul_rn(x, settings.repetition);
    const float penalty = __fmul_rn(settings.frequency, seen / 2) + (seen >= 2 ? settings.presence : 0);
    return min(max(x, -1e37f), 1e37f) - penalty;
}

// The grid is (segments / WARPS, picks).
KERNEL(THREADS) sample_survey(
    Workspace work, SamplingTables tables, Picks picks,
    bool for_candidates) {  // which need no weights, and no copy of logits that nothing adjusts
    __shared__ float bias[WARPS * SEGMENT];
    wait_for_inputs();
    const int segment = blockIdx.x * WARPS + warp_id(), first = work.first_token, count = work.token_count;
    const Pick pick(tables, picks, blockIdx.y);
    if (pick.is_skipped()) return;
    float x[HELD];
    work.raw(pick.index, gridDim.y).load(x, segment);

    const int biases = pick.samples() ? pick.options.biases : 0;
    if (biases) {
        UNROLL for (int i = 0; i < HELD; i++) bias[i * THREADS + threadIdx.x] = 0;
        __syncthreads();
        ROLLED for (int i = threadIdx.x; i < biases; i += THREADS) {
            const i64 entry = pick.row * MAX_LOGIT_BIAS + i;
            const u32 at = tables.bias_tokens[entry] - first - blockIdx.x * WARPS * SEGMENT;
            if (at < WARPS * SEGMENT) bias[at] = tables.bias_values[entry];
        }
        __syncthreads();
    }
    if (segment >= work.segments()) return;

    Summary summary = {};
    if (pick.wants_logprobs()) {
        summary.raw_best = best_under(~0ull, x, segment);
        UNROLL for (int i = 0; i < HELD; i++) summary.raw_weight += __expf(x[i] - logit_of(summary.raw_best));
        summary.raw_weight = warp_sum(summary.raw_weight);
    }
    bool is_finite = true;
    UNROLL for (int i = 0; i < HELD; i++)
        is_finite &= held_token(segment, i) >= count || fabsf(x[i]) < INFINITY;
    if (!__all_sync(ALL_LANES, is_finite)) summary.raw_weight = NOT_A_NUMBER;

    if (pick.samples()) {
        if (biases)
            UNROLL for (int i = 0; i < HELD; i++) x[i] += bias[held_token(warp_id(), i)];
        if (pick.settings.penalises()) {
            const int* history = tables.seen + pick.row * tables.vocab + first;
            int seen[HELD];
            UNROLL for (int i = 0; i < HELD; i++) seen[i] = history[min(held_token(segment, i), count - 1)];
            ROLLED for (int back = 0; back < pick.depth; back++) {
                const int draft = tables.known(picks.drafts[pick.index - back], pick.row) - first;
                UNROLL for (int i = 0; i < HELD; i++) seen[i] += held_token(segment, i) == draft ? 2 : 0;
            }
            UNROLL for (int i = 0; i < HELD; i++)
                if (held_token(segment, i) < count) x[i] = penalise(x[i], seen[i], pick.settings);
        }
        if (pick.is_masked)
            UNROLL for (int i = 0; i < HELD; i += 4) {
                const int token = first + held_token(segment, i);
                const u32* mask = picks.masks + pick.index * picks.mask_words;
                const u32 bits = token < first + count ? mask[token / 32] >> token % 32 : 0;
                UNROLL for (int j = 0; j < 4; j++) x[i + j] = bits >> j & 1 ? x[i + j] : -INFINITY;
            }
        if (!for_candidates || pick.adjusts_logits())
            UNROLL for (int i = 0; i < HELD; i += 4) {
                const float4 run = {x[i], x[i + 1], x[i + 2], x[i + 3]};
                *reinterpret_cast<float4*>(work.adjusted_of(pick.index) + held_token(segment, i)) = run;
            }

        summary.peak = x[0];
        UNROLL for (int i = 1; i < HELD; i++) summary.peak = max(summary.peak, x[i]);
        summary.peak = warp_max(summary.peak);
        if (!for_candidates && summary.peak > -INFINITY) {  // all may be masked
            const float sharpness = min(1 / pick.settings.temperature, 1e38f);
            UNROLL for (int i = 0; i < HELD; i++) summary.weight += __expf((x[i] - summary.peak) * sharpness);
            summary.weight = warp_sum(summary.weight);
        }
    }
    if (lane_id() == 0) work.summaries[pick.index].put(segment, summary);
}
