// Sampling under a small top-k, from each rank's best tokens. ops/reference/candidates.py explains why that
// is exact. Defines: those of sample.cuh.
//
// `sample_survey` goes once over a rank's logits and notes each segment's peak. `find_candidates` then reads
// only the segments with the highest peaks, about k of them. A rank that is alone goes on to draw the token
// in that same launch. Several exchange their candidates, and each runs `draw_candidates`.
//
// So few tokens are left that each can count those above it, and nothing is sorted. Whatever is added up over
// them is an integer, so the order in which they were found does not matter.
#pragma once
#include "gumbel.cuh"
#include "sample.cuh"

constexpr int DRAW_THREADS = 128;

// What one rank sends for one pick. Only what the pick needs is written.
struct Candidates {
    RawTotal raw_total;
    float target_raw;                // -inf on the ranks that lack the target
    u64 alternatives[MAX_LOGPROBS];  // as `rank_of` gives them
    // The first k places hold the best tokens, in no order.
    int tokens[MAX_CANDIDATES];
    int counts[MAX_CANDIDATES];  // of the equal tokens that each stands for; 0 in an empty place
    float adjusted[MAX_CANDIDATES], raw[MAX_CANDIDATES];  // their logits
};
static_assert(sizeof(Candidates) == 4 * CANDIDATE_WORDS, "the host allocates them");

DEVICE int top_k_of(const Pick& pick) {
    if (pick.settings.is_greedy()) return 1;
    return pick.options.top_k ? min(pick.options.top_k, (i64)MAX_CANDIDATES) : MAX_CANDIDATES;
}

// All ranks' candidates for one pick. A whole block of DRAW_THREADS must call its methods.
template <int COUNT> struct AllRanks {
    const Candidates* of_first;
    int stride;

    DEVICE const Candidates& operator[](int rank) const { return of_first[rank * stride]; }

    DEVICE RawTotal raw_total() const {
        RawTotal total = of_first->raw_total;
        UNROLL for (int rank = 1; rank < COUNT; rank++) {
            const RawTotal own = (*this)[rank].raw_total;
            const float peak = max(total.peak, own.peak);
            total = {peak, total.weight * __expf(total.peak - peak) + own.weight * __expf(own.peak - peak)};
        }
        return total;
    }

    DEVICE float target_raw() const {
        float raw = -INFINITY;
        UNROLL for (int rank = 0; rank < COUNT; rank++) raw = max(raw, (*this)[rank].target_raw);
        return raw;
    }

    // Calls report(place, rank) in some thread for each of the `count` likeliest tokens.
    template <class Report> DEVICE void find_likeliest(int count, Report report) const {
        ROLLED for (int i = threadIdx.x; i < COUNT * count; i += DRAW_THREADS) {
            const u64 own = (*this)[i / count].alternatives[i % count];
            int place = 0;
            ROLLED for (int rank = 0; rank < COUNT; rank++)
                ROLLED for (int j = 0; j < count; j++) place += (*this)[rank].alternatives[j] > own;
            if (place < count) report(place, own);
        }
    }

    // Applies the filters and the noise. Every thread gets the token, and one calls report(its raw logit).
    template <class Report> DEVICE int choose(const Pick& pick, Report report) const {
        __shared__ float depths[COUNT * MAX_CANDIDATES];
        __shared__ int counts[COUNT * MAX_CANDIDATES];
        __shared__ u64 weights[COUNT * MAX_CANDIDATES];  // in units of 2^-40 of the best token's
        const Floats& settings = pick.settings;
        const int k = top_k_of(pick), size = COUNT * k;
        // Candidate i of all is in this place of this rank's.
        const auto place = [&](int i) { return COUNT == 1 ? i : i % k; };
        const auto owner = [&](int i) -> const Candidates& { return (*this)[COUNT == 1 ? 0 : i / k]; };

        float peak = -INFINITY;
        ROLLED for (int i = threadIdx.x; i < size; i += DRAW_THREADS) {
            peak = max(peak, owner(i).adjusted[place(i)]);
            counts[i] = owner(i).counts[place(i)];
        }
        const Depths below{nullptr, block_max<DRAW_THREADS>(peak), settings.divisor()};
        ROLLED for (int i = threadIdx.x; i < size; i += DRAW_THREADS)
            depths[i] = below.of(owner(i).adjusted[place(i)]);
        __syncthreads();

        // Min-p and top-k. A candidate that they drop weighs nothing.
        const float limit = settings.min_p_depth();
        ROLLED for (int i = threadIdx.x; i < size; i += DRAW_THREADS) {
            const float depth = depths[i];
            int above = 0;
            _Pragma("unroll 4") for (int j = 0; j < size; j++) above += depths[j] < depth ? counts[j] : 0;
            const bool is_kept = above < k && depth <= limit;
            weights[i] = is_kept ? counts[i] * max((u64)(__expf(-depth) * 0x1p40f), 1ull) : 0;
        }
        __syncthreads();

        // Top-p, and the race for the largest noise - depth.
        const Gumbel noise(pick.options.seed, pick.position);
        double best = -INFINITY;
        int winner = -1, winners_index;
        ROLLED for (int i = threadIdx.x; i < size; i += DRAW_THREADS) {
            if (!weights[i]) continue;
            const float depth = depths[i];
            u64 above = 0, total = 0;
            _Pragma("unroll 4") for (int j = 0; j < size; j++) {
                above += depths[j] < depth ? weights[j] : 0;
                total += weights[j];
            }
            if (settings.top_p < 1 && above && above >= (double)settings.top_p * total) continue;
            const int token = owner(i).tokens[place(i)];
            const double score = (settings.is_greedy() ? 0 : noise.exact(token)) - depth;
            if (score > best || (score == best && token < winner))
                best = score, winner = token, winners_index = i;
        }
        const bool leads = best == block_max<DRAW_THREADS>(best);
        const int token = ~block_max<DRAW_THREADS>(leads ? ~(u32)winner : 0);  // the earliest of equals
        if (token >= 0 && token == winner) report(owner(winners_index).raw[place(winners_index)]);
        return token;
    }
};

// Answers one of `pick_count` picks. A whole block of DRAW_THREADS must call it. `counters` is [pick_count].
template <int COUNT>
DEVICE void draw(
    AllRanks<COUNT> ranks, const SamplingTables& tables, const Picks& picks, int pick_count, const Pick& pick,
    u32* counters) {
    int* tokens = picks.tokens + pick.index * ANSWERS;
    float* logprobs = picks.logprobs + pick.index * ANSWERS;
    const RawTotal total = ranks.raw_total();
    const auto report_logprob = [&](float raw) {
        if (pick.wants_logprobs()) logprobs[0] = total.logprob(raw);
    };
    int token = -1;
    if (total.is_finite()) {
        token = pick.samples() ? ranks.choose(pick, report_logprob) : pick.target;
        if (!pick.samples() && threadIdx.x == 0) report_logprob(ranks.target_raw());
        ranks.find_likeliest(min((int)pick.options.alternatives, tables.vocab), [&](int place, u64 rank) {
            tokens[1 + place] = token_of(rank), logprobs[1 + place] = total.logprob(logit_of(rank));
        });
    }
    if (threadIdx.x == 0) tokens[0] = token;
    settle(tables, picks, pick_count, pick, token, counters);
}
