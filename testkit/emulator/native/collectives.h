// Instructions that move data between the lanes of a warp.
#pragma once
#include "memory.h"

constexpr u32 UNDEFINED = ~0u;  // a NaN in every float format

enum class Shuffle { UP, DOWN, BUTTERFLY, INDEX };

// Operands: the value, whether its source was in range, a, b, c (segment mask and clamp), the member mask.
template <Shuffle MODE>
void shuffle(Warp& warp, const Instruction& ins) {
    if (!gather(warp, ins.operands[5])) return;
    const u32 *a = warp.lanes<u32>(ins.operands[2]), *b = warp.lanes<u32>(ins.operands[3]);
    const u32 *c = warp.lanes<u32>(ins.operands[4]), *members = warp.lanes<u32>(ins.operands[5]);
    u32 values[LANES], in_range[LANES], sources[LANES], present[LANES], active = warp.active;
    for (s32 lane = 0; lane < LANES; lane++) {
        s32 delta = b[lane] & 31, segment = c[lane] >> 8 & 31;
        s32 bound = (lane & segment) | (c[lane] & 31 & ~segment);
        s32 source = MODE == Shuffle::UP          ? lane - delta
                     : MODE == Shuffle::DOWN      ? lane + delta
                     : MODE == Shuffle::BUTTERFLY ? lane ^ delta
                                                  : (lane & segment) | (delta & ~segment);
        in_range[lane] = MODE == Shuffle::UP ? source >= bound : source <= bound;
        sources[lane] = in_range[lane] ? source : lane;
        present[lane] = (active & members[lane]) >> sources[lane] & 1;
    }
    for (u32 lane = 0; lane < LANES; lane++) values[lane] = a[sources[lane]];
    for (u32 lane = 0; lane < LANES; lane++) values[lane] = present[lane] ? values[lane] : UNDEFINED;
    warp.merge(ins.operands[0], values);
    warp.merge(ins.operands[1], in_range);
}

HANDLER(shuffle_up) { shuffle<Shuffle::UP>(warp, ins); }
HANDLER(shuffle_down) { shuffle<Shuffle::DOWN>(warp, ins); }
HANDLER(shuffle_bfly) { shuffle<Shuffle::BUTTERFLY>(warp, ins); }
HANDLER(shuffle_idx) { shuffle<Shuffle::INDEX>(warp, ins); }

HANDLER(active_mask) {
    EACH_LANE(lane, warp.active) warp.set(ins.operands[0], lane, warp.active);
}

// Operands: the result, a, the member mask. `combine` gets the lanes that take part, and the lane that asks.
template <class Combine>
void across_lanes(Warp& warp, const Instruction& ins, bool per_lane, Combine combine) {
    if (!gather(warp, ins.operands[2])) return;
    u32 results[LANES] = {}, previous = 0, result = 0;
    EACH_LANE(lane, warp.active) {
        u32 members = warp.get(ins.operands[2], lane) & warp.active;
        if (per_lane || members != previous) result = combine(members, lane);
        results[lane] = result;
        previous = members;
    }
    warp.merge(ins.operands[0], results);
}

#define VOTE(name, expression) \
    HANDLER(vote_##name) { \
        across_lanes(warp, ins, false, [&](u32 members, u32) -> u32 { \
            u32 yes = warp.where(ins.operands[1]) & members; \
            return expression; \
        }); \
    }

VOTE(ballot, yes)
VOTE(any, yes != 0)
VOTE(all, yes == members)
VOTE(uni, yes == 0 || yes == members)

inline u32 matching(const Warp& warp, Operand values, u32 members, u32 lane) {
    u32 same = 0;
    EACH_LANE(other, members) same |= u32(warp.get(values, other) == warp.get(values, lane)) << other;
    return same;
}

HANDLER(match_any) {
    across_lanes(warp, ins, true,
                 [&](u32 members, u32 lane) { return matching(warp, ins.operands[1], members, lane); });
}

HANDLER(match_all) {
    across_lanes(warp, ins, false, [&](u32 members, u32 lane) {
        return matching(warp, ins.operands[1], members, lane) == members ? members : 0;
    });
}

#define REDUCE(name, Type, expression) \
    HANDLER(reduce_##name) { \
        across_lanes(warp, ins, false, [&](u32 members, u32) -> u32 { \
            Type a = warp.get(ins.operands[1], first_lane(members)); \
            EACH_LANE(lane, members & (members - 1)) { \
                Type b = warp.get(ins.operands[1], lane); \
                a = expression; \
            } \
            return a; \
        }); \
    }

REDUCE(add_u32, u32, a + b)
REDUCE(add_s32, s32, a + b)
REDUCE(min_u32, u32, std::min(a, b))
REDUCE(min_s32, s32, std::min(a, b))
REDUCE(max_u32, u32, std::max(a, b))
REDUCE(max_s32, s32, std::max(a, b))
REDUCE(and_b32, u32, a& b)
REDUCE(or_b32, u32, a | b)
REDUCE(xor_b32, u32, a ^ b)

// A fragment is one register across the warp. Read as 64 halves, it is an 8x8 matrix in row-major order:
// lane l holds columns 2 (l % 4) and 2 (l % 4) + 1 of row l / 4.
inline void transpose(const void* from, void* to) {
    using Row = u16 __attribute__((vector_size(16), aligned(2)));
    Row rows[8], next[8];
    memcpy(rows, from, sizeof rows);
    for (int round = 0; round < 3; round++) {  // three perfect shuffles swap the row and column bits
        for (int i = 0; i < 4; i++) {
            next[2 * i] = __builtin_shuffle(rows[i], rows[i + 4], Row{0, 8, 1, 9, 2, 10, 3, 11});
            next[2 * i + 1] = __builtin_shuffle(rows[i], rows[i + 4], Row{4, 12, 5, 13, 6, 14, 7, 15});
        }
        std::copy_n(next, 8, rows);
    }
    memcpy(to, rows, sizeof rows);
}

// Operands: the fragments, the address. Lane 8 i + r gives the address of row r of fragment i.
HANDLER(load_matrix) {
    if (!gather_whole(warp)) return;
    Addresses addresses(warp, ins.operands[ins.count], ins.offset, ins.space);
    u32 lanes = ALL_LANES >> (LANES - 8 * ins.count);
    each_span(warp, addresses, lanes, 16, SHARED, Access::READ, [&](const Span& span) {
        check_reads(warp, span, 16);
        EACH_LANE(lane, span.lanes)
            memcpy(warp.lanes<u32>(ins.operands[lane / 8]) + lane % 8 * 4, span.host(lane), 16);
    });
}

HANDLER(transpose_matrix) {
    if (gather_whole(warp)) transpose(warp.lanes<u32>(ins.operands[1]), warp.lanes<u32>(ins.operands[0]));
}

// D [16, 8] = A [16, 8 STEPS] B + C. Operands: 4 of D, 2 STEPS of A, STEPS of B, 4 of C.
// A's fragments go down, then across. B's are transposed. D and C hold a column pair in two registers.
template <class Format, int STEPS>
void multiply(Warp& warp, const Instruction& ins) {
    if (!gather_whole(warp)) return;
    const Operand *d = ins.operands, *a = d + 4, *b = a + 2 * STEPS, *c = b + STEPS;
    f32x8 right[STEPS][8], sums[2][8];
    for (int step = 0; step < STEPS; step++) {
        u32 fragment[LANES];
        transpose(warp.lanes<u32>(b[step]), fragment);
        unpack<Format>(fragment, reinterpret_cast<f32*>(right[step]));
    }
    for (int half = 0; half < 2; half++) {
        f32* sum = reinterpret_cast<f32*>(sums[half]);
        const f32 *even = warp.lanes<f32>(c[2 * half]), *odd = warp.lanes<f32>(c[2 * half + 1]);
        for (int lane = 0; lane < LANES; lane++) sum[2 * lane] = even[lane], sum[2 * lane + 1] = odd[lane];
        for (int step = 0; step < STEPS; step++) {
            f32 left[64];
            unpack<Format>(warp.lanes<u32>(a[2 * step + half]), left);
            asm("" : "+m"(left));  // broadcasts from memory are quicker than shuffles of registers
            for (int k = 0; k < 8; k++)
                for (int row = 0; row < 8; row++) sums[half][row] += left[8 * row + k] * right[step][k];
        }
    }
    for (int half = 0; half < 2; half++) {
        const f32* sum = reinterpret_cast<f32*>(sums[half]);
        f32* __restrict even = warp.lanes<f32>(d[2 * half]), * __restrict odd =
                                                                 warp.lanes<f32>(d[2 * half + 1]);
        for (int lane = 0; lane < LANES; lane++) even[lane] = sum[2 * lane], odd[lane] = sum[2 * lane + 1];
    }
}

HANDLER(mma_m16n8k8_f16) { multiply<F16, 1>(warp, ins); }
HANDLER(mma_m16n8k8_bf16) { multiply<BF16, 1>(warp, ins); }
HANDLER(mma_m16n8k16_f16) { multiply<F16, 2>(warp, ins); }
HANDLER(mma_m16n8k16_bf16) { multiply<BF16, 2>(warp, ins); }
