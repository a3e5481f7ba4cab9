// Sampling from whole logits, in three launches that do not sort. candidates.cuh has the shorter way that a
// small top-k allows. Defines: SEGMENT and `sampling.CONSTANTS`.
//
// The vocabulary is cut into at most 1,024 segments. `sample_survey` applies biases and penalties, and notes
// each segment's best token and total weight. `sample_filter` turns min-p, top-k and top-p into one limit on
// a token's depth, (largest logit - its logit) / temperature, and skips every segment that lies wholly below
// the limit so far: under a top-k of 99 it reads about 99. `sample_draw` adds the noise to what is left.
// Rounding follows the reference step by step wherever it could reorder two tokens.
//
// A token and its drafts are sampled side by side, each as if the drafts before it were right. Only then is
// it known which were, and only those picks leave a trace in the tables.
#pragma once
#include "drafts.cuh"
#include "overlap.cuh"

#define NOT_A_NUMBER __uint_as_float(~0u)

constexpr int THREADS = 128, WARPS = THREADS / 32;  // where a warp takes one segment
constexpr int FILTER_THREADS = 1024;  // one for each segment
constexpr int HELD = SEGMENT / 32;  // a lane's tokens, in runs of 4
constexpr int ANSWERS = 1 + MAX_LOGPROBS;  // of a pick

// A row of `SamplingTables.floats`, and of `ints`.
struct Floats {
    float temperature, top_p, min_p, presence, frequency, repetition;

    DEVICE bool penalises() const { return presence != 0 || frequency != 0 || repetition != 1; }
    DEVICE bool is_greedy() const { return temperature == 0; }
    DEVICE float divisor() const { return is_greedy() ? 1 : temperature; }
    DEVICE float min_p_depth() const { return min_p ? (float)-log((double)min_p) : INFINITY; }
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

// One of the `Picks`, with the settings of its row. They are read at once, so that the loads overlap.
struct Pick {
    int index, target, position, depth;
    i64 row;
    bool is_masked;
    Floats settings;
    Ints options;

    DEVICE Pick(const SamplingTables& tables, const Picks& picks, int index)
        : index(index), target(picks.targets[index]), position(picks.positions[index]),
          depth(picks.depths ? picks.depths[index] : 0), row(picks.rows[index]),
          is_masked(picks.masked && picks.masked[index]), settings(tables.floats[row]),
          options(tables.ints[row]) {}

    DEVICE bool is_skipped() const { return target == SKIPPED; }
    DEVICE bool samples() const { return target < 0; }
    DEVICE bool wants_logprobs() const { return options.alternatives >= 0; }
    DEVICE bool adjusts_logits() const { return options.biases || settings.penalises() || is_masked; }
};

// A logit and its token as one number: the larger logit is larger, and of equals the earlier token.
DEVICE u64 rank_of(float logit, int token) {
    const u32 bits = __float_as_uint(__fadd_rn(logit, 0));  // -0 becomes 0
    return (u64)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | (u32)~token;
}
DEVICE float logit_of(u64 rank) {
    const u32 bits = rank >> 32;
    return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}
DEVICE int token_of(u64 rank) { return ~(u32)rank; }

// What the survey notes of a segment. The raw logits give the logprobs, and the adjusted ones the token.
struct Summary {
    u64 raw_best;      // this and the next are 0 if no logprobs are wanted
    float raw_weight;  // relative to the best; always NaN if a logit is not finite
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

// The inverse of `thread_of`: the segment that a lane of this warp looks after.
DEVICE int segment_of(int lane) { return 32 * lane + warp_id(); }

// A row's largest raw logit, and the sum of exp(logit - peak), which is NaN if a logit is not finite.
struct RawTotal {
    float peak, weight;

    DEVICE bool is_finite() const { return !isnan(weight); }
    DEVICE float logprob(float logit) const { return logit - peak - logf(weight); }
};

// Over the segments of a whole block of FILTER_THREADS. A thread without a segment brings zeros.
DEVICE RawTotal add_segments(const Summary& own, bool wants_logprobs) {
    if (!wants_logprobs) return {0, __syncthreads_or(isnan(own.raw_weight)) ? NOT_A_NUMBER : 1};
    const float peak = logit_of(block_max<FILTER_THREADS>(own.raw_best));
    const float share = own.raw_weight == 0 ? 0 : own.raw_weight * __expf(logit_of(own.raw_best) - peak);
    return {peak, block_sum<FILTER_THREADS>(share)};
}

// What the filter finds for a row.
struct __align__(16) Verdict {
    RawTotal raw;
    float peak, limit;
};

DEVICE int held_token(int segment, int i) { return segment * SEGMENT + i / 4 * 128 + 4 * lane_id() + i % 4; }

// One row of logits that lie as [ranks, rows, shard]. Its tokens are numbered from 0.
struct Logits {
    const float* data;
    int rows, shard, count;

    DEVICE const float* at(int token) const {
        return data + (i64)(token / shard) * rows * shard + token % shard;
    }

    // A lane's tokens of a segment, and -inf past the last token.
    DEVICE void load(float (&x)[HELD], int segment) const {
        const auto load_run = [&](int i, const float* from) {
            const float4 run = *reinterpret_cast<const float4*>(from);
            x[i] = run.x, x[i + 1] = run.y, x[i + 2] = run.z, x[i + 3] = run.w;
        };
        if ((segment + 1) * SEGMENT <= min(shard, count)) {  // the usual case, without divisions or bounds
            UNROLL for (int i = 0; i < HELD; i += 4) load_run(i, data + held_token(segment, i));
            return;
        }
        UNROLL for (int i = 0; i < HELD; i += 4)
            if (held_token(segment, i) < count) load_run(i, at(held_token(segment, i)));
        UNROLL for (int i = 0; i < HELD; i++)
            if (held_token(segment, i) >= count) x[i] = -INFINITY;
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

// Calls report(place, rank) in some thread for each of the `count` likeliest tokens, from place 0 on.
// `own_best` is the best of this thread's segment. A whole block of FILTER_THREADS must call it.
template <class Report>
DEVICE void find_likeliest(const Logits& raw, u64 own_best, int count, Report report) {
    ROLLED for (int place = 0; place < count; place++) {
        const u64 best = block_max<FILTER_THREADS>(own_best);
        const int home = token_of(best) / SEGMENT;
        if (home % 32 != warp_id()) continue;
        float x[HELD];  // the segment that yields a token looks for its next best
        raw.load(x, home);
        const u64 next = best_under(best, x, home);
        if (home != segment_of(lane_id())) continue;
        own_best = next;
        report(place, best);
    }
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

// The step's logits, and what the launches hand on: `sampling.Workspace`.
struct Workspace {
    const float* logits;  // [ranks, picks, shard]
    int shard;
    int first_token, token_count;  // that they are for: the vocabulary, or one rank's part of it
    float* adjusted;               // [picks, segments * SEGMENT]
    Summaries* summaries;          // [picks]

    DEVICE int segments() const { return ceil_div(token_count, SEGMENT); }
    DEVICE Logits raw(int pick, int picks) const {
        return {logits + (i64)pick * shard, picks, shard, token_count};
    }
    // A row in one piece, as a rank's own are.
    DEVICE Logits own_tokens(const float* row) const { return {row, 1, 1 << 30, token_count}; }
    // In a block of FILTER_THREADS: that of this thread's segment, or else one that adds nothing.
    DEVICE Summary own_summary(int pick) const {
        const int segment = segment_of(lane_id());
        return segment < segments() ? summaries[pick][segment] : Summary{0, 0, -INFINITY, 0};
    }
    DEVICE float* adjusted_of(int pick) const { return adjusted + (i64)pick * segments() * SEGMENT; }
};

// Accepts or rejects drafts, and enters the tokens that stand in their row's history. One whole block calls
// it for each of the `pick_count` picks, once its first thread has written `token`. Of a token and its
// drafts, the last to come does the work. `counters` is [pick_count].
DEVICE void settle(
    const SamplingTables& tables, const Picks& picks, int pick_count, const Pick& pick, int token,
    u32* counters) {
    if (!pick.samples() || pick.row == NULL_ROW) return;  // padding would race for the null row
    const int first = pick.index - pick.depth, count = 1 + count_drafts(picks.depths, first, pick_count);
    if (count > 1 && !is_last_block(counters + first, count)) return;
    if (warp_id()) return;

    const int depth = lane_id(), at = first + depth;  // a lane for each pick
    const bool exists = depth < count, is_draft = exists && depth;
    if (exists && at != pick.index) token = __ldcg(picks.tokens + at * ANSWERS);
    const int draft = is_draft ? tables.known(picks.drafts[at], pick.row) : 0;
    const int before = __shfl_up_sync(ALL_LANES, token, 1);
    const int reached = __ffs(__ballot_sync(ALL_LANES, !exists || (is_draft && before != draft))) - 1;
    const int kept = __popc(__ballot_sync(ALL_LANES, depth < reached && token >= 0));
    if (exists && depth >= reached) picks.tokens[at * ANSWERS] = REJECTED;
    if (depth < kept && pick.settings.penalises())
        atomicAdd(tables.seen + pick.row * tables.vocab + token, 2);
    if (depth != kept - 1) return;
    tables.last_tokens[pick.row] = token;
    if (tables.accepted) tables.accepted[pick.row] = depth;
}
