// Drafts among the sequences of a `Batch`, or among `Picks`.
#pragma once
#include "common.cuh"

// How many drafts follow the real token at `index`, of `count` in all. The whole warp must call it.
DEVICE int count_drafts(const int* depths, int index, int count) {
    if (!depths) return 0;
    const int at = index + 1 + lane_id();
    return __ffs(__ballot_sync(ALL_LANES, at >= count || depths[at] == 0)) - 1;
}

// A token that may be negative, as in `Batch.tokens`.
DEVICE int known_token(int token, const int* last_tokens, int table_rows, int row) {
    return token < 0 ? last_tokens[(-1 - token) * table_rows + row] : token;
}
