// Sampling in three launches, none of which sorts. Defines: SEGMENT and `sampling.CONSTANTS`.
//
// The vocabulary is cut into at most 1,024 segments. `sample_survey` applies biases and penalties, and notes
// each segment's best token and total weight. `sample_filter` turns min-p, top-k and top-p into one limit on
// a token's depth, (largest logit - its logit) / temperature, and skips every segment that lies wholly below
// the limit so far: under a top-k of 20 it reads about 20. `sample_draw` adds the noise to what is left.
// Rounding follows the reference step by step wherever it could reorder two tokens.
//
// A token and its drafts are sampled side by side, each as if the drafts before it were right. Only then is
// it known which were, and only those picks leave a trace in the tables.
#pragma once
#include "drafts.cuh"

constexpr int THREADS = 128, WARPS = THREADS / 32;  // where a warp takes one segment
constexpr int FILTER_THREADS = 1024;  // one for each segment
constexpr int HELD = SEGMENT / 32;  // a lane's tokens, in runs of 4

// A row of `SamplingTables.floats`, and of `ints`.
struct Floats {
    float temperature, top_p, min_p, presence, frequency, repetition;

    DEVICE bool penalises() const { return presence != 0 || frequency != 0 || repetition != 1; }
};
struct Ints {
    i64 seed, top_k, alternatives, biases;
};

// As in ops/operands.py.
struct SamplingTables {
    const Floats* floats;
    const Ints* ints;
    const int* bias_tokens;
    const float* bias_values;
    int *seen, *last_tokens, *accepted;
    int row_count, vocab;

    DEVICE int known(int token, int row) const { return known_token(token, last_tokens, row_count, row); }
};
struct Picks {
    const int *rows, *positions, *targets;
    int* tokens;
    float* logprobs;
    const int *depths, *drafts, *masked;
    const u32* masks;
    int mask_words;
};

// A logit and its token as one number: the larger logit is larger, and of equals the earlier token.
DEVICE u64 rank_of(float logit, int token) {
    const u32 bits = __float_as_uint(__fadd_rn(logit, 0));  // -0 becomes 0
    return (u64)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | (u32)~token;
}
DEVICE float logit_of(u64 rank) { return __uint_as_float(rank >> 63 ? rank >> 32 ^ 1u << 31 : ~rank >> 32); }
DEVICE int token_of(u64 rank) { return ~(u32)rank; }

// What the survey notes of a segment. The raw logits give the logprobs, and the adjusted ones the token.
struct Summary {
    u64 raw_best;
    float raw_weight;  // relative to the best; NaN if a logit is not finite
    float peak, weight;
};

// A pick's summaries, in the order of the filter's threads, so that its loads are contiguous. Likely tokens
// tend to have neighbouring ids, so neighbouring segments go to different warps.
struct Summaries {
    u64 raw_best[FILTER_THREADS];
    float raw_weight[FILTER_THREADS], peak[FILTER_THREADS], weight[FILTER_THREADS];

    DEVICE void put(int segment, Summary s) {
        const int i = thread_of(segment);
        raw_best[i] = s.raw_best, raw_weight[i] = s.raw_weight, peak[i] = s.peak, weight[i] = s.weight;
    }
    DEVICE Summary operator[](int segment) const {
        const int i = thread_of(segment);
        return {raw_best[i], raw_weight[i], peak[i], weight[i]};
    }
    static DEVICE int thread_of(int segment) { return segment % 32 * 32 + segment / 32; }
};
static_assert(sizeof(Summaries) == 20 * FILTER_THREADS, "the host allocates them");

// What the filter finds for a row.
struct __align__(16) Verdict {
    float raw_peak, log_total;  // NaN if a logit is not finite
    float peak, limit;

    DEVICE float logprob(float logit) const { return logit - raw_peak - log_total; }
};

DEVICE int held_token(int segment, int i) { return segment * SEGMENT + i / 4 * 128 + 4 * lane_id() + i % 4; }

// One row of the logits, which are [ranks, rows, shard].
struct RawLogits {
    const float* data;
    int rows, shard, vocab;

    DEVICE const float* at(int token) const {
        return data + (i64)(token / shard) * rows * shard + token % shard;
    }

    DEVICE void load(float (&x)[HELD], int segment) const {
        UNROLL for (int i = 0; i < HELD; i += 4) {
            const int token = held_token(segment, i);
            const float4 run = token < vocab ? *reinterpret_cast<const float4*>(at(token)) : float4{};
            x[i] = run.x, x[i + 1] = run.y, x[i + 2] = run.z, x[i + 3] = run.w;
        }
        UNROLL for (int i = 0; i < HELD; i++) x[i] = held_token(segment, i) < vocab ? x[i] : -INFINITY;
    }
};

// The best of a segment's tokens that rank under `bound`. The whole warp must call it.
DEVICE u64 best_under(u64 bound, const float (&x)[HELD], int segment) {
    u64 best = 0;
    UNROLL for (int i = 0; i < HELD; i++) {
        const u64 rank = rank_of(x[i], held_token(segment, i));
        if (rank < bound) best = max(best, rank);
    }
    return warp_max(best);
}

// One row's adjusted logits, seen as depths.
struct Depths {
    const float* adjusted;
    float peak, temperature;

    DEVICE float of(float logit) const { return (peak - logit) / temperature; }

    DEVICE void load(float (&depth)[HELD], int segment) const {
        UNROLL for (int i = 0; i < HELD; i += 4) {
            const float4 run = *reinterpret_cast<const float4*>(adjusted + held_token(segment, i));
            depth[i] = of(run.x), depth[i + 1] = of(run.y);
            depth[i + 2] = of(run.z), depth[i + 3] = of(run.w);
        }
    }
};

// The step's logits, [ranks, picks, shard], and what the three launches hand on: `sampling.Workspace`.
struct Workspace {
    const float* logits;
    int shard;
    float* adjusted;       // [picks, segments * SEGMENT]
    Summaries* summaries;  // [picks]
    Verdict* verdicts;     // [picks]

    DEVICE RawLogits raw(int pick, int picks, int vocab) const {
        return {logits + (i64)pick * shard, picks, shard, vocab};
    }
    DEVICE float* adjusted_of(int pick, int segments) const {
        return adjusted + (i64)pick * segments * SEGMENT;
    }
};
