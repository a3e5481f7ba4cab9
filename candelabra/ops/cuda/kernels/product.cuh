// What a block of a matrix kernel computes, and how its sums become outputs.
//
// Warps leave their sums in shared memory, a row for each token. The block adds those of warps that split K,
// then those of blocks that split K, always in the same order; then bias and SiLU-times-up; and stores
// four neighbouring outputs a thread. Blocks that split K meet in global memory: each leaves its sums there,
// and the last to arrive adds them all. No block waits for another, and no float goes through an atomic.
#pragma once
#include "weights.cuh"

DEVICE int log2_of(int power_of_two) { return __popc(power_of_two - 1); }

// Up to CAPACITY tokens that go through the same matrix.
template <int CAPACITY> struct Group {
    int expert, count, first;
    const int* pairs;

    // `table` is [groups][expert, count, CAPACITY pairs], where a pair is token * top_k + choice.
    // Without a table, the groups are runs of all `tokens`.
    DEVICE Group(const int* table, int index, int tokens) : first(index * CAPACITY) {
        const int* entry = table + index * (2 + CAPACITY);
        expert = table ? entry[0] : 0;
        count = table ? entry[1] : min(CAPACITY, tokens - first);
        pairs = table ? entry + 2 : nullptr;
    }

    DEVICE int row(int slot) const { return pairs ? pairs[slot] : first + slot; }
};

// A block's place in the grid.
struct Place {
    int strip;  // of output columns
    int split, splits;
    int meeting;  // the same for all blocks that split one sum
};

DEVICE Place place_in_grid() {
    return {(int)blockIdx.x, (int)blockIdx.y, (int)gridDim.y, int(blockIdx.z * gridDim.x + blockIdx.x)};
}

// Sums in shared memory; `stride` is a multiple of 32. The XOR spreads over all banks both what a warp writes
// (8 columns of every other token) and what a quarter warp reads (16 columns of two neighbouring tokens).
struct Sums {
    float* data;
    int stride;

    DEVICE float* at(int token, int column) const {
        return data + token * stride + (column ^ (token / 2 % 4 * 8) ^ (token % 2 * 16));
    }

    // Keep an mma's result, whose 8 tokens and 16 columns start at those given.
    DEVICE void put(int token, int column, const float (&c)[4]) const {
        const int g = lane_id() / 4, t = lane_id() % 4;
        UNROLL for (int i = 0; i < 4; i++) *at(token + 2 * t + i % 2, column + g + i / 2 * 8) = c[i];
    }
};

DEVICE void operator+=(float4& a, float4 b) { a.x += b.x, a.y += b.y, a.z += b.z, a.w += b.w; }

struct Output {
    void* data;
    int stride, columns;
    bool fp32;
    bool gated;  // the matrix has 2 * columns rows, gate then up, and `columns` is a multiple of TILE
    const float* bias;
    float4* partials;
    u32* counters;

    // The i-th of a strip's `tiles` tiles. If gated, the second half are the up tiles of the first half.
    DEVICE int tile(int strip, int tiles, int i) const {
        const int wide = gated ? tiles / 2 : tiles, last = (columns - 1) / TILE;
        return min(strip * wide + (i & (wide - 1)), last) + (i < wide ? 0 : last + 1);
    }

    // `sums` holds `slices` terms of `width` columns side by side. The whole block must call this.
    template <int THREADS, int CAPACITY>
    DEVICE void write(Sums sums, int slices, int width, const Group<CAPACITY>& group, Place place) const {
        __syncthreads();
        const auto of_block = [&](int slot, int column) {
            float4 sum = {};
            _Pragma("unroll 4") for (int slice = 0; slice < slices; slice++)
                sum += *reinterpret_cast<const float4*>(sums.at(slot, slice * width + column));
            return sum;
        };
        const auto partial = [&](int split, int slot, int column) {
            return partials + (((place.meeting * place.splits + split) * CAPACITY + slot) * width + column) / 4;
        };
        if (place.splits > 1) {
            each_vector<THREADS>(group.count, width, [&](int slot, int column) {
                *partial(place.split, slot, column) = of_block(slot, column);
            });
            if (!is_last_block(counters + place.meeting, place.splits)) return;
        }
        const int wide = gated ? width / 2 : width;
        each_vector<THREADS>(group.count, wide, [&](int slot, int column) {
            const int n = place.strip * wide + column;
            if (n >= columns) return;
            float4 y = {};
            ROLLED for (int up = 0; up <= gated; up++) {
                float4 sum = {};
                if (place.splits == 1) {
                    sum = of_block(slot, up * wide + column);
                } else {
                    _Pragma("unroll 4") for (int split = 0; split < place.splits; split++)
                        sum += __ldcg(partial(split, slot, up * wide + column));
                }
                if (bias) sum += *reinterpret_cast<const float4*>(bias + up * columns + n);
                y = up ? float4{silu(y.x) * sum.x, silu(y.y) * sum.y, silu(y.z) * sum.z, silu(y.w) * sum.w} : sum;
            }
            store((i64)group.row(slot) * stride + n, min(4, columns - n), y);
        });
    }

    template <int THREADS, class Visit> static DEVICE void each_vector(int tokens, int width, Visit visit) {
        const int shift = log2_of(width / 4), column = 4 * threadIdx.x & (width - 1);
        ROLLED for (int slot = threadIdx.x >> shift; slot < tokens; slot += THREADS >> shift) visit(slot, column);
    }

    DEVICE void store(i64 at, int count, float4 y) const {
        float* wide = static_cast<float*>(data) + at;
        act* narrow = static_cast<act*>(data) + at;
        if (count == 4 && fp32 && (u64)wide % 16 == 0) {
            *reinterpret_cast<float4*>(wide) = y;
        } else if (count == 4 && !fp32 && (u64)narrow % 8 == 0) {
            *reinterpret_cast<uint2*>(narrow) = {pack2(y.x, y.y), pack2(y.z, y.w)};
        } else {
            ROLLED for (int i = 0; i < count; i++, y = {y.y, y.z, y.w}) {
                if (fp32) wide[i] = y.x;
                else narrow[i] = to_act(y.x);
            }
        }
    }
};

// Kernels take no structs. These match `matmul.output_arguments`.
#define OUTPUT_PARAMETERS(o)                                                                           \
    void *o##_data, int o##_stride, int o##_columns, int o##_fp32, int o##_gated, const float *o##_bias, \
        float4 *o##_partials, u32 *o##_counters
#define OUTPUT(o) \
    (Output{o##_data, o##_stride, o##_columns, o##_fp32 != 0, o##_gated != 0, o##_bias, o##_partials, o##_counters})
