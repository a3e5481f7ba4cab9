// How packed weights are laid out, unpacked and multiplied. Every matrix kernel goes through here.
//
// Weights are the 16-row operand of the mma and tokens the 8-column one, so a small batch wastes little.
// A warp works on a chunk of 64 columns of a tile of 16 rows, which is four mmas. A dot product does not care
// about the order of its terms, so lane (g, t) takes columns 8t to 8t + 7 of each half chunk, of rows g and
// g + 8. Its share of a row of activations, or of plain row-major weights, is then one 16-byte load that
// needs no shuffle. Other codes are stored ready for their lane (packing.py):
//
//   codes  [tile][chunk][bits / 4][lane] 16 bytes, so a warp's load is 512 bytes in a row
//   scales [tile][group][g] two fp16, for rows g and g + 8
//   bytes  [tile][group][g] two zero points, or two fp8 scales
//   gain   [tile][row] fp32
#pragma once
#include "forms.cuh"

// How many scales and pairs of bytes a lane needs for a chunk, or 1: an array cannot be empty.
template <class Form> constexpr int SCALES = Form::IS_SCALED ? Form::SPANS : 1;
template <class Form> constexpr int BYTES = Form::HAS_BYTES && Form::SPANS > 1 ? 2 : 1;

// The span in which this lane's columns of half `h` of a chunk lie.
template <class Form> DEVICE int own_span(int h) {
    return Form::SPANS == 4 ? 2 * h + lane_id() % 4 / 2 : h;
}

// A lane's share of a chunk, as it lies in memory.
template <class Form> struct Chunk {
    uint4 codes[Form::BITS / 4];
    u32 scales[SCALES<Form>], bytes[BYTES<Form>];
};

// A lane's share of a chunk, ready for the tensor cores.
template <class Form> struct Operands {
    u32 a[4][4];
    float2 scales[SCALES<Form>];

    // sums [16 rows, 8 tokens] += this chunk times x, which holds each half chunk of token g.
    DEVICE void multiply(float (&sums)[4], const uint4 (&x)[2]) const {
        if constexpr (!Form::IS_SCALED) {
            UNROLL for (int h = 0; h < 2; h++) multiply_half(sums, h, x[h]);
        } else {
            UNROLL for (int span = 0; span < Form::SPANS; span++) {
                // A span of 16 columns belongs to half of the lanes, so the others put in zeros.
                const int h = 2 * span / Form::SPANS;
                float part[4] = {};
                multiply_half(part, h, own_span<Form>(h) == span ? x[h] : uint4{});
                if (Form::SPANS == 1) multiply_half(part, 1, x[1]);
                add_scaled(sums, part, span);
            }
        }
    }

    DEVICE void add_scaled(float (&sums)[4], const float (&part)[4], int span) const {
        UNROLL for (int i = 0; i < 4; i++)
            sums[i] = fmaf(part[i], i < 2 ? scales[span].x : scales[span].y, sums[i]);
    }

    DEVICE void multiply_half(float (&sums)[4], int h, uint4 x) const {
        mma(sums, a[2 * h], x.x, x.y);
        mma(sums, a[2 * h + 1], x.z, x.w);
    }
};

template <class Form> DEVICE Operands<Form> unpack(const Chunk<Form>& chunk) {
    Operands<Form> operands;
    UNROLL for (int m = 0; m < 4; m++) {
        UNROLL for (int i = 0; i < 4; i++) {
            const int h = m / 2, r = i % 2;
            if constexpr (Form::SPANS == 0) {
                operands.a[m][i] = word(chunk.codes[2 * h + r], m % 2 * 2 + i / 2);
            } else {
                const int bit = (4 * m + i) * Form::BITS, at = bit / 16;
                const u32 both = Form::prepare(__byte_perm(chunk.bytes[h % BYTES<Form>], 0, 0x4140));
                const u32 own = __byte_perm(both, 0, r ? 0x3232 : 0x1010);
                operands.a[m][i] = Form::values(word(chunk.codes[at / 4], at % 4), bit % 16, own);
            }
        }
    }
    if constexpr (Form::IS_SCALED)
        UNROLL for (int s = 0; s < Form::SPANS; s++) operands.scales[s] = unpack_fp16(chunk.scales[s]);
    return operands;
}

// What a tile's finished sums are still to be multiplied by. Lane i holds row i's, which takes one register.
struct Gain {
    float own;

    template <class Form> DEVICE void apply(float (&c)[4]) const {
        if constexpr (Form::SPANS > 0) {
            UNROLL for (int r = 0; r < 2; r++) {
                const float factor = __shfl_sync(ALL_LANES, own, lane_id() / 4 + 8 * r) * Form::UNIT;
                c[2 * r] *= factor, c[2 * r + 1] *= factor;
            }
        }
    }
};

// A matrix, or a stack of them: `packing.MatrixStruct`. Tiles are counted through the whole stack.
struct Matrix {
    const uint4* codes;
    const u32* scales;
    const unsigned short* bytes;
    const float* gain;  // may be null
    int tiles, chunks, groups;
    u32 reciprocal;  // 2 ** 32 / the group size, rounded up

    template <class Form> DEVICE const uint4* codes_of(int tile) const {
        return codes + (i64)tile * chunks * (8 * Form::BITS);
    }

    template <class Form> DEVICE u32 group_of(int chunk, int span) const {
        return __umulhi(chunk * CHUNK + span * CHUNK / max(Form::SPANS, 1), reciprocal);
    }

    DEVICE Gain gain_of(int tile) const {
        return {gain ? __ldg(gain + (tile * TILE + lane_id() % TILE)) : 1};
    }
};
