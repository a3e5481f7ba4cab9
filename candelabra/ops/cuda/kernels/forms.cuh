// The forms that weights take in a kernel: how a form's fields become activations for the tensor cores.
//
// The mma only ever gets numbers that both activation types hold exactly, so a weight loses no bit:
// an integer less its zero point, a level, an fp8 value, or an fp4 value times its fp8 scale. An fp16 scale
// would not fit, so it multiplies the fp32 sum of a span of columns, at one FMA for up to four mmas. In the
// same way, a minimum multiplies the sum of the span's activations.
//
//   BITS       of a field
//   SPANS      the runs of columns in a chunk that may lie in different groups; 0 for plain weights
//   IS_SCALED  each row of a block has an fp16 scale. Without subscales, a block is one group
//   HAS_BYTES  each row of a group has a byte: a zero point, or an fp8 scale
//   UNIT       what the sums must still be multiplied by
//   prepare    turns the byte at the bottom of each half of a word into an activation
//   values     the fields at `bit` of each half of a word, given their row's prepared byte in both halves
#pragma once
#include "levels.cuh"
#include "overlap.cuh"
#include "small_floats.cuh"

constexpr int TILE = 16, CHUNK = 64;

// What most forms lack.
struct Basic {
    static constexpr bool HAS_MINIMUMS = false;   // each fp16 scale has an fp16 minimum beside it
    static constexpr bool HAS_LEVELS = false;     // a field picks one of the matrix's 16 levels
    static constexpr bool HAS_SUBSCALES = false;  // a span multiplies its block's scale and minimum by bytes
    static constexpr bool IN_ONE_BLOCK = false;   // all the spans of a chunk are
};

struct Plain : Basic {
    static constexpr int BITS = 16, SPANS = 0, UNIT = 1;
    static constexpr bool IS_SCALED = false, HAS_BYTES = false;
};

// In the place of a matrix that a launch does not have.
struct Absent : Plain {};
template <class Form> constexpr bool EXISTS = true;
template <> constexpr bool EXISTS<Absent> = false;

// Which integer stands for 0: the middle one, its group's zero point, or 0 itself beside a minimum.
enum Origin { MIDDLE, ZERO_POINT, MINIMUM };

// SPAN divides the group size.
template <int FIELD_BITS, int SPAN, Origin ORIGIN> struct Integer : Basic {
    static constexpr int BITS = FIELD_BITS, SPANS = CHUNK / SPAN, UNIT = 1;
    static constexpr bool IS_SCALED = true;
    static constexpr bool HAS_BYTES = ORIGIN == ZERO_POINT, HAS_MINIMUMS = ORIGIN == MINIMUM;

    static DEVICE u32 values(u32 fields, int bit, u32 zero) {
        if constexpr (HAS_BYTES) return subtract(prepare(fields >> bit), zero);
        if constexpr (BITS > ACT_MANTISSA) return prepare(fields >> bit);
        constexpr u32 ZEROS = HAS_MINIMUMS ? 0 : 0x10001 << BITS - 1;
        // fp16 has room for a second field above the first. That saves a shift; 1 / 16 undoes its place.
        if (BITS == 4 && !BF16 && bit % 8) {
            const u32 raised = mask_xor(fields >> bit - 4, 0x00f000f0, BASE);  // 1024 + 16 * field
            constexpr u32 OFFSET = SIGNS | powers_of_2(6) | ZEROS << 4;     // -(64 + zero)
            return multiply_add2(raised, powers_of_2(-4), OFFSET);
        }
        return subtract(prepare(fields >> bit), BASE | ZEROS);
    }

    // The field plus a constant, with no conversion: put into the mantissa of BASE, it adds to BASE.
    static DEVICE u32 prepare(u32 fields) {
        if constexpr (BITS <= ACT_MANTISSA) return mask_xor(fields, ((1 << BITS) - 1) * 0x10001, BASE);
        // bf16 has room for 7 bits. The eighth lands on an exponent, where it turns 256 into 128.
        // The difference is the field less 128.
        return subtract(mask_xor(fields, 0x007f007f, BASE), mask_xor(fields, 0x00800080, BASE | 0x00800080));
    }

  private:
    static constexpr u32 BASE = powers_of_2(ACT_MANTISSA);  // its last bit is worth 1

    // (a & b) ^ c. Left to itself, the compiler spends an instruction on each constant.
    static DEVICE u32 mask_xor(u32 a, u32 b, u32 c) {
        asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "r"(b), "r"(c));
        return a;
    }

    static DEVICE u32 subtract(u32 a, u32 b) { return multiply_add2(b, SIGNS | powers_of_2(0), a); }
};

// Its values come from the matrix's `LevelTable`.
template <int SPAN> struct Levels : Integer<4, SPAN, MIDDLE> {
    static constexpr bool HAS_LEVELS = true;
};

// Subscales, for groups of one span. A short block is one that whole chunks do not fill.
template <class Form> struct InShortBlocks : Form {
    static constexpr bool HAS_SUBSCALES = true;
};
template <class Form> struct InBlocks : InShortBlocks<Form> {
    static constexpr bool IN_ONE_BLOCK = true;
};

// Names without commas, which a define cannot hold.
template <int SPAN> using Int4 = Integer<4, SPAN, MIDDLE>;
template <int SPAN> using Int5 = Integer<5, SPAN, MIDDLE>;
template <int SPAN> using Int6 = Integer<6, SPAN, MIDDLE>;
template <int SPAN> using Int8 = Integer<8, SPAN, MIDDLE>;
template <int SPAN> using AsymmetricInt4 = Integer<4, SPAN, ZERO_POINT>;
template <int SPAN> using AsymmetricInt8 = Integer<8, SPAN, ZERO_POINT>;
template <int SPAN> using AffineInt4 = Integer<4, SPAN, MINIMUM>;
template <int SPAN> using AffineInt5 = Integer<5, SPAN, MINIMUM>;

template <int SPAN> struct Fp8 : Basic {
    static constexpr int BITS = 8, SPANS = CHUNK / SPAN, UNIT = 1;
    static constexpr bool IS_SCALED = true, HAS_BYTES = false;

    static DEVICE u32 prepare(u32) { return 0; }

    static DEVICE u32 values(u32 fields, int bit, u32) {
#if __CUDA_ARCH__ >= 890 && !BF16  // one instruction widens two neighbouring bytes, but only to fp16
        const unsigned short both = __byte_perm(fields, 0, 0x3120) >> 2 * bit;
        u32 pair;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(both));
        return pair;
#else
        return from_fp8(fields, bit);
#endif
    }
};

// One multiplication both applies the scale and makes up the difference of the biases, but for UNIT: with all
// of it, a scale of 448 would overflow. Each lane scales its own columns, so any group size costs the same.
struct Fp4 : Basic {
    static constexpr int BITS = 4, SPANS = 4, UNIT = 1 << 7;
    static constexpr bool IS_SCALED = false, HAS_BYTES = true;

    static DEVICE u32 prepare(u32 scales) {
        return multiply2(from_fp8(scales, 0), powers_of_2(ACT_BIAS - FP4_BIAS - 7));
    }
    static DEVICE u32 values(u32 fields, int bit, u32 scales) {
        // One multiplication of integers makes both copies that `widen` would shift for.
        constexpr int SIZE = ACT_MANTISSA - 1;  // where the three low bits belong
        const int low = bit % 8;
        const u32 alone = fields >> bit - low & 0x000f000f << low;
        const u32 spread = alone * ((1 << 12 | 1 << SIZE) >> low) & (SIGNS | 0x00070007 << SIZE);
        return multiply2(BF16 ? spread : widen<4>(fields, bit), scales);  // in fp16 the copies would overlap
    }
};
