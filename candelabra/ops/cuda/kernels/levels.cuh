// Fields of 4 bits that pick among 16 levels. The table stays in registers, where a permutation of bytes
// looks up four fields at once. It is an argument, so all tables share one kernel.
#pragma once
#include "common.cuh"

// `__byte_perm`, without the instruction that clears the fourth bit of each selector.
DEVICE u32 permute(u32 a, u32 b, u32 selectors) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selectors));
    return a;
}

// 16 bytes: `packing.ByteTable`.
struct ByteTable {
    u32 first, second, third, fourth;

    // For the four fields in half `which` of a word. A permutation chooses among 8 bytes, so a field's low
    // three bits pick from each half of the table, and its fourth chooses between the two.
    DEVICE u32 pick(u32 fields, int which) const {
        const u32 within = (fields & 0x77777777) >> 16 * which;
        const u32 between = (fields >> 1 & 0x44444444 | 0x32103210) >> 16 * which;
        return permute(permute(first, second, within), permute(third, fourth, within), between);
    }
};

// The levels as activations, byte by byte: `packing.LevelTable`.
struct LevelTable {
    ByteTable low, high;

    // For the two fields in byte `at` of a word.
    DEVICE u32 values(u32 fields, int at) const {
        return permute(low.pick(fields, at / 2), high.pick(fields, at / 2), at % 2 ? 0x7362 : 0x5140);
    }
};
