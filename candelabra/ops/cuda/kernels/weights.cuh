// How packed weights are laid out, unpacked and multiplied. Every matrix kernel goes through here.
//
// Weights are the 16-row operand of the mma and tokens the 8-column one, so a small batch wastes little.
// A warp works on a chunk of 64 columns of a tile of 16 rows, which is four mmas. A dot product does not care
// about the order of its terms, so lane (g, t) takes columns 8t to 8t + 7 of each half chunk, of rows g and
// g + 8. Its share of a row of activations, or of plain row-major weights, is then one 16-byte load that
// needs no shuffle. Other codes are stored ready for their lane (packing.py):
//
//   codes  [tile][chunk] of these, one after the other, as far as the form has them:
//              [bits / 4][lane] 16 bytes, so a warp's load is 512 bytes in a row
//              [lane] 4 or 8 bytes: the bits above a field's fourth
//              [g][subscales, subminimums][span] two bytes, for rows g and g + 8. A subscale has 128 added
//   scales [tile][block][g][scales, minimums] two fp16, for rows g and g + 8
//   bytes  [tile][group][g] two zero points, or two fp8 scales
//   gain   [tile][row] fp32
#pragma once
#include "forms.cuh"

// The runs of columns in a chunk that may lie in different blocks.
template <class Form> constexpr int BLOCKS = Form::SPANS && !Form::IN_ONE_BLOCK ? Form::SPANS : 1;
// How many pairs of bytes a lane needs for a chunk, or 1: an array cannot be empty.
template <class Form> constexpr int BYTES = Form::HAS_BYTES && Form::SPANS > 1 ? 2 : 1;

// A lane's words: of a chunk's high bits, of a block's scales and minimums, and of a chunk's subscales.
template <class Form> constexpr int HIGH_WORDS = Form::BITS % 4;
template <class Form> constexpr int SCALE_WORDS = 1 + Form::HAS_MINIMUMS;
template <class Form>
constexpr int SUBSCALE_WORDS = Form::HAS_SUBSCALES * Form::SPANS * SCALE_WORDS<Form> / 2;
// The size of a tile's chunk, in units of 16 bytes.
template <class Form> constexpr int CHUNK_UNITS = 8 * Form::BITS + 2 * SUBSCALE_WORDS<Form>;

// What one load brings: 1, 2 or 4 words, or none.
template <int COUNT> struct alignas(COUNT ? 4 * COUNT : 4) Words {
    u32 at[COUNT ? COUNT : 1];

    // From entry `index` of an array of these, which is constant if it is in global memory.
    template <bool IS_GLOBAL> DEVICE void load(const void* array, u32 index) {
        const Words* from = static_cast<const Words*>(array) + index;
        if constexpr (COUNT && !IS_GLOBAL) {
            *this = *from;
        } else if constexpr (COUNT == 1) {
            *this = {__ldg(from->at)};
        } else if constexpr (COUNT == 2) {
            const uint2 v = __ldg(reinterpret_cast<const uint2*>(from));
            *this = {v.x, v.y};
        } else if constexpr (COUNT == 4) {
            const uint4 v = __ldg(reinterpret_cast<const uint4*>(from));
            *this = {v.x, v.y, v.z, v.w};
        }
    }
};

// The span in which this lane's columns of half `h` of a chunk lie.
template <class Form> DEVICE int own_span(int h) {
    return Form::SPANS == 4 ? 2 * h + lane_id() % 4 / 2 : h;
}

// A lane's share of a chunk, as it lies in memory.
template <class Form> struct Chunk {
    uint4 codes[Form::BITS / 4];
    Words<HIGH_WORDS<Form>> high;
    Words<SUBSCALE_WORDS<Form>> subscales;
    Words<SCALE_WORDS<Form>> scales[BLOCKS<Form>];
    u32 bytes[BYTES<Form>];

    // What follows the codes of the chunk that starts at `start`.
    template <bool IS_GLOBAL> DEVICE void load_tail(const uint4* start) {
        high.template load<IS_GLOBAL>(start + 32, lane_id());
        subscales.template load<IS_GLOBAL>(start + 8 * Form::BITS, lane_id() / 4);
    }

    // Register `i` of mma `m`, given its row's prepared byte.
    DEVICE u32 values(int m, int i, u32 prepared, const LevelTable& levels) const {
        const int r = i % 2;
        if constexpr (Form::HAS_LEVELS) {
            return levels.values(word(codes[0], m), i);
        } else if constexpr (HIGH_WORDS<Form> > 0) {
            // Four fields become bytes at once. `values` ignores what lies above them.
            const int bit = (2 * m + r) * HIGH_WORDS<Form>;
            const u32 all = high.at[bit / 8], above = bit % 8 < 4 ? all << 4 - bit % 8 : all >> bit % 8 - 4;
            u32 fields = word(codes[0], m) >> 4 * r;
            asm("lop3.b32 %0, %0, %1, 0x0f0f0f0f, 0xe4;" : "+r"(fields) : "r"(above));  // the mask picks %0
            return Form::values(fields, i / 2 * 8, prepared);
        } else {
            const int bit = (4 * m + i) * Form::BITS, at = bit / 16;
            return Form::values(word(codes[at / 4], at % 4), bit % 16, prepared);
        }
    }

    // A span's scales (`which` is 0) or minimums (1), for rows g and g + 8.
    DEVICE float2 factors(int which, int span) const {
        const float2 of_block = unpack_fp16(scales[span % BLOCKS<Form>].at[which]);
        if constexpr (!Form::HAS_SUBSCALES) return of_block;
        // In the mantissa of 2 ** 15, a byte adds to it. Conversions are slower, and both products are exact.
        const int pair = which * Form::SPANS + span;
        const auto times_byte = [&](float factor, int r) {
            const int byte = pair % 2 * 2 + r;
            const u32 raised = __byte_perm(subscales.at[pair / 2], 0x47000000, 0x7404 | byte << 4);
            return fmaf(__uint_as_float(raised), factor, factor * -(0x1p15f + (which ? 0 : 128)));
        };
        return {times_byte(of_block.x, 0), times_byte(of_block.y, 1)};
    }
};

// A lane's share of a chunk, ready for the tensor cores.
template <class Form> struct Operands {
    u32 a[4][4];
    float2 scales[Form::IS_SCALED ? Form::SPANS : 1], minimums[Form::HAS_MINIMUMS ? Form::SPANS : 1];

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
        if constexpr (Form::HAS_MINIMUMS) subtract_minimums(sums, x);
    }

    DEVICE void add_scaled(float (&sums)[4], const float (&part)[4], int span) const {
        UNROLL for (int i = 0; i < 4; i++)
            sums[i] = fmaf(part[i], i < 2 ? scales[span].x : scales[span].y, sums[i]);
    }

    DEVICE void multiply_half(float (&sums)[4], int h, uint4 x) const {
        mma(sums, a[2 * h], x.x, x.y);
        mma(sums, a[2 * h + 1], x.z, x.w);
    }

    // Rows of ones add up a span's activations. If a half chunk has two spans, row g takes the first and row
    // g + 8 the second. These mmas are the same for all tiles, so the compiler makes them once.
    DEVICE void subtract_minimums(float (&sums)[4], const uint4 (&x)[2]) const {
        constexpr u32 ONES = powers_of_2(0);
        constexpr int RUNS = Form::SPANS == 1 ? 1 : 2, IN_RUN = Form::SPANS / RUNS;
        const u32 first = IN_RUN == 2 && own_span<Form>(0) ? 0 : ONES;
        const u32 second = IN_RUN == 2 ? first ^ ONES : ONES;
        const u32 ones[] = {first, second, first, second};
        float totals[RUNS][4] = {};
        UNROLL for (int h = 0; h < 2; h++) {
            mma(totals[h % RUNS], ones, x[h].x, x[h].y);
            mma(totals[h % RUNS], ones, x[h].z, x[h].w);
        }
        UNROLL for (int span = 0; span < Form::SPANS; span++) {
            UNROLL for (int i = 0; i < 4; i++) {
                const float total = totals[span / IN_RUN][span % IN_RUN * 2 + i % 2];
                sums[i] = fmaf(-total, i < 2 ? minimums[span].x : minimums[span].y, sums[i]);
            }
        }
    }
};

template <class Form> DEVICE Operands<Form> unpack(const Chunk<Form>& chunk, const LevelTable& levels) {
    Operands<Form> operands;
    UNROLL for (int m = 0; m < 4; m++) {
        UNROLL for (int i = 0; i < 4; i++) {
            const int h = m / 2, r = i % 2;
            if constexpr (Form::SPANS == 0) {
                operands.a[m][i] = word(chunk.codes[2 * h + r], m % 2 * 2 + i / 2);
            } else {
                const u32 both = Form::prepare(__byte_perm(chunk.bytes[h % BYTES<Form>], 0, 0x4140));
                operands.a[m][i] = chunk.values(m, i, __byte_perm(both, 0, r ? 0x3232 : 0x1010), levels);
            }
        }
    }
    UNROLL for (int span = 0; span < Form::IS_SCALED * Form::SPANS; span++) {
        operands.scales[span] = chunk.factors(0, span);
        if constexpr (Form::HAS_MINIMUMS) operands.minimums[span] = chunk.factors(1, span);
    }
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
    int tiles, chunks, blocks;
    u32 reciprocal;  // 2 ** 32 / the block size, rounded up
    LevelTable levels;

    template <class Form> DEVICE const uint4* codes_of(int tile) const {
        return codes + (i64)tile * chunks * CHUNK_UNITS<Form>;
    }

    template <class Form> DEVICE u32 block_of(int chunk, int span) const {
        return __umulhi(chunk * CHUNK + span * CHUNK / max(Form::SPANS, 1), reciprocal);
    }

    // Where a lane finds its scales and bytes of a tile's first block.
    DEVICE u32 first_scales(int tile) const { return 8 * tile * blocks + lane_id() / 4; }

    // A lane's share of a chunk that is not plain. `own` is where its codes start.
    template <class Form>
    DEVICE void load(Chunk<Form>& to, const uint4* own, u32 first_scales, int chunk) const {
        UNROLL for (int i = 0; i < Form::BITS / 4; i++) to.codes[i] = load16_once(own + 32 * i);
        to.template load_tail<true>(own - lane_id());
        const auto place = [&](int span) { return first_scales + 8 * block_of<Form>(chunk, span); };
        UNROLL for (int b = 0; b < Form::IS_SCALED * BLOCKS<Form>; b++)
            to.scales[b].template load<true>(scales, place(b));
        UNROLL for (int h = 0; h < Form::HAS_BYTES * BYTES<Form>; h++)
            to.bytes[h] = __ldg(bytes + place(own_span<Form>(h)));
    }

    DEVICE Gain gain_of(int tile) const {
        return {gain ? __ldg(gain + (tile * TILE + lane_id() % TILE)) : 1};
    }
};
