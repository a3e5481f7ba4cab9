// How packed weights are laid out, loaded, unpacked and multiplied. Every matrix kernel goes through here.
//
// Weights are the 16-row operand of the mma and tokens the 8-column one, so a small batch wastes little.
// A warp works on a chunk of 64 columns of a tile of 16 rows, which is four mmas. A dot product does not care
// about the order of its terms, so lane (g, t) takes columns 8t to 8t + 7 of each half chunk, of rows g and
// g + 8. Its share of a row of activations, or of plain row-major weights, is then one 16-byte load that
// needs no shuffle. Integer codes are stored ready for their lane (packing.py):
//
//   codes  [tile][chunk][bits / 4][lane] 16 bytes, so a warp's load is 512 bytes in a row
//   scales [tile][group][g] two fp16, for rows g and g + 8
//   zeros  [tile][group][g] two bytes
//
// The mma gets code - zero, which both activation types hold exactly. The scale multiplies the fp32 sum
// of a span of columns, so it keeps all its bits and costs one FMA for up to four mmas.
//
// A new kind of weight is a new form: a struct like `Integer`.
#pragma once
#include "common.cuh"

constexpr int TILE = 16, CHUNK = 64;

struct Plain {
    static constexpr int BITS = 16, SPANS = 0;
    static constexpr bool ZEROS = false;
};

// SPAN is 16, 32 or 64, and divides the group size. Without stored zeros, all are 2 ** (BITS - 1).
template <int FIELD_BITS, int SPAN, bool STORED_ZEROS> struct Integer {
    static constexpr int BITS = FIELD_BITS, SPANS = CHUNK / SPAN;
    static constexpr bool ZEROS = STORED_ZEROS;

    // The lowest field of each half of `fields`, less its zero point, as two activations.
    static DEVICE u32 values(u32 fields, u32 zero) {
        if constexpr (ZEROS) return subtract(offset(fields), offset(zero * 0x10001));
        if constexpr (IS_SPLIT) return offset(fields);
        return subtract(offset(fields), BASE | 0x10001 << (BITS - 1));
    }

  private:
    static constexpr u32 BASE = BF16 ? 0x43004300 : 0x64006400;  // 128 and 1024: the last bit is worth 1
    static constexpr bool IS_SPLIT = BF16 && BITS == 8;

    // The field plus a constant, with no conversion: put into the mantissa of BASE, it adds to BASE.
    static DEVICE u32 offset(u32 fields) {
        if constexpr (!IS_SPLIT) return mask_xor(fields, ((1 << BITS) - 1) * 0x10001, BASE);
        // bf16 has room for 7 bits. The eighth lands on an exponent, where it turns 256 into 128.
        // The difference is the field less 128.
        return subtract(mask_xor(fields, 0x007f007f, BASE), mask_xor(fields, 0x00800080, BASE | 0x00800080));
    }

    // (a & b) ^ c. Left to itself, the compiler spends an instruction on each constant.
    static DEVICE u32 mask_xor(u32 a, u32 b, u32 c) {
        asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "r"(b), "r"(c));
        return a;
    }

    static DEVICE u32 subtract(u32 a, u32 b) {
#if BF16
        asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(0xbf80bf80));  // sm_80 has no bf16 sub
#else
        asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#endif
        return a;
    }
};

// Names without commas, which a define cannot hold.
template <int SPAN> using Int4 = Integer<4, SPAN, false>;
template <int SPAN> using Int8 = Integer<8, SPAN, false>;
template <int SPAN> using Int4Zeros = Integer<4, SPAN, true>;
template <int SPAN> using Int8Zeros = Integer<8, SPAN, true>;

template <class Form> constexpr int SCALES = Form::SPANS ? Form::SPANS : 1;  // an array cannot be empty

// A lane's share of a chunk, as it lies in memory.
template <class Form> struct Chunk {
    uint4 codes[Form::BITS / 4];
    u32 scales[SCALES<Form>], zeros[SCALES<Form>];
};

// A lane's share of a chunk, ready for the tensor cores.
template <class Form> struct Operands {
    u32 a[4][4];
    float2 scales[SCALES<Form>];

    // sums [16 rows, 8 tokens] += this chunk times x, which holds each half chunk of token g.
    DEVICE void multiply(float (&sums)[4], const uint4 (&x)[2]) const {
        if constexpr (Form::SPANS == 0) {
            UNROLL for (int h = 0; h < 2; h++) multiply_half(sums, h, x[h]);
        } else {
            UNROLL for (int span = 0; span < Form::SPANS; span++) {
                // A span of 16 columns belongs to half of the lanes, so the others put in zeros.
                const bool mine = Form::SPANS < 4 || lane_id() % 4 / 2 == span % 2;
                const int h = 2 * span / Form::SPANS;
                float part[4] = {};
                multiply_half(part, h, mine ? x[h] : uint4{});
                if (Form::SPANS == 1) multiply_half(part, 1, x[1]);
                UNROLL for (int i = 0; i < 4; i++)
                    sums[i] = fmaf(part[i], i < 2 ? scales[span].x : scales[span].y, sums[i]);
            }
        }
    }

    DEVICE void multiply_half(float (&sums)[4], int h, uint4 x) const {
        mma(sums, a[2 * h], x.x, x.y);
        mma(sums, a[2 * h + 1], x.z, x.w);
    }
};

DEVICE u32 word(uint4 v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

template <class Form> DEVICE Operands<Form> unpack(const Chunk<Form>& chunk) {
    Operands<Form> operands;
    UNROLL for (int m = 0; m < 4; m++) {
        UNROLL for (int i = 0; i < 4; i++) {
            const int h = m / 2, r = i % 2;
            if constexpr (Form::SPANS == 0) {
                operands.a[m][i] = word(chunk.codes[2 * h + r], m % 2 * 2 + i / 2);
            } else {
                const int bit = (4 * m + i) * Form::BITS, at = bit / 16, span = h * Form::SPANS / 2;
                const bool later = Form::SPANS == 4 && lane_id() % 4 >= 2;
                const u32 zeros = later ? chunk.zeros[span | (Form::SPANS == 4)] : chunk.zeros[span];
                const u32 fields = word(chunk.codes[at / 4], at % 4) >> bit % 16;
                operands.a[m][i] = Form::values(fields, zeros >> 8 * r & 255);
            }
        }
    }
    UNROLL for (int s = 0; s < Form::SPANS; s++) operands.scales[s] = unpack_fp16(chunk.scales[s]);
    return operands;
}

// A matrix, or a stack of them. Tiles are counted through the whole stack.
template <class Form> struct Matrix {
    const uint4* codes;
    const u32* scales;
    const unsigned short* zeros;
    int tiles, chunks, groups;
    u32 reciprocal;  // 2 ** 32 / the group size, rounded up

    DEVICE const uint4* codes_of(int tile) const { return codes + (i64)tile * chunks * (8 * Form::BITS); }

    DEVICE u32 group_of(int chunk, int span) const {
        return __umulhi(chunk * CHUNK + span * (CHUNK / SCALES<Form>), reciprocal);
    }
};

// Kernels take no structs. These match `Packed.arguments`.
#define MATRIX_PARAMETERS(m)                                                                       \
    const uint4 *m##_codes, const u32 *m##_scales, const unsigned short *m##_zeros, int m##_tiles, \
        int m##_chunks, int m##_groups, u32 m##_reciprocal
#define MATRIX(Form, m) \
    (Matrix<Form>{m##_codes, m##_scales, m##_zeros, m##_tiles, m##_chunks, m##_groups, m##_reciprocal})
