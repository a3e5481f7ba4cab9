// The matrix product for many tokens, dense or grouped by expert.
// Defines: FORM, STAGES. The grid is (strips, splits of K, groups).
//
// A block multiplies 128 rows by 64 tokens, a chunk at a time, while cp.async brings the next STAGES - 1
// chunks into shared memory, still packed. Each warp owns 32 rows for all the tokens, so a weight is
// unpacked once and feeds up to eight mmas, and each read of activations feeds two tiles. Runs of 16 tokens
// that a group lacks are neither copied nor multiplied: most experts get few tokens.
#include "product.cuh"

using Form = FORM;
constexpr int TOKENS = 64, WARPS = 4, THREADS = 32 * WARPS, TILES = 2 * WARPS;

struct Scaling {
    u32 scales[8];
    unsigned short bytes[8];
};

struct Stage {  // `matmul._stage_bytes` is its size
    uint4 x[TOKENS * 8];
    uint4 codes[TILES][8 * Form::BITS];
    Scaling scaling[TILES][Form::SPANS ? Form::SPANS : 1];
};

// Where 16-byte unit `unit` of a 128-byte row lies. Both one unit of 8 rows (ldmatrix) and four units of two
// neighbouring rows (a quarter warp's 16-byte loads) then cover all banks.
DEVICE int swizzled(int row, int unit) { return row * 8 + (unit ^ (row % 2 * 4 + row / 2 % 4)); }

// One warp: start to copy a chunk of `tile` into place `i` of the stage.
template <class F>
DEVICE void fetch_weights(Stage& stage, int i, const Matrix& matrix, int tile, int chunk) {
    const int lane = lane_id();
    UNROLL for (int j = 0; j < F::BITS / 4; j++) {
        const int row = 4 * j + lane / 8, unit = lane % 8;
        const int to = F::SPANS ? 32 * j + lane : swizzled(row, unit);
        const int from = F::SPANS ? chunk * 8 * F::BITS + to : (row * matrix.chunks + chunk) * 8 + unit;
        cp_async(&stage.codes[i][to], matrix.codes_of<F>(tile) + from);
    }
    const int span = lane / 3, piece = lane % 3;  // two pieces of scales, one of bytes
    if (span < F::SPANS && (piece < 2 ? F::IS_SCALED : F::HAS_BYTES)) {
        const u32 at = 8 * (tile * matrix.groups + matrix.group_of<F>(chunk, span));
        const void* from = piece < 2 ? (const void*)(matrix.scales + at + 4 * piece) : matrix.bytes_at(at);
        cp_async(reinterpret_cast<uint4*>(stage.scaling[i]) + lane, from);
    }
}

template <class F> DEVICE Operands<F> read_weights(const Stage& stage, int i) {
    const int lane = lane_id();
    if constexpr (F::SPANS == 0) {
        Operands<F> operands;
        UNROLL for (int m = 0; m < 4; m++)
            ldmatrix(operands.a[m], &stage.codes[i][swizzled(lane % 16, 2 * m + lane / 16)]);
        return operands;
    } else {
        Chunk<F> chunk = {};
        UNROLL for (int j = 0; j < F::BITS / 4; j++) chunk.codes[j] = stage.codes[i][32 * j + lane];
        UNROLL for (int span = 0; span < F::IS_SCALED * F::SPANS; span++)
            chunk.scales[span] = stage.scaling[i][span].scales[lane / 4];
        UNROLL for (int h = 0; h < F::HAS_BYTES * BYTES<F>; h++)
            chunk.bytes[h] = stage.scaling[i][own_span<F>(h)].bytes[lane / 4];
        return unpack(chunk);
    }
}

// Half `h` of a chunk of 8 tokens, with the columns in the order that `read_weights` gave them.
DEVICE uint4 read_tokens(const Stage& stage, int octet, int h) {
    const int lane = lane_id();
    if constexpr (Form::SPANS > 0) return stage.x[64 * octet + swizzled(lane / 4, 4 * h + lane % 4)];
    u32 b[4];
    ldmatrix(b, &stage.x[64 * octet + swizzled(lane % 8, 4 * h + lane / 8)]);
    return {b[0], b[1], b[2], b[3]};
}

KERNEL(THREADS, 2)
batch_matmul(Output out, Matrix matrix, const uint4* x, int tokens, const int* groups, u32 share) {
    extern __shared__ __align__(128) Stage stages[];
    const Group<TOKENS> group(groups, blockIdx.z, tokens);
    if (!group.count) return;
    const Place place = place_in_grid();

    // A thread copies one unit of one token in each run of 16. Slots past the group repeat its last token.
    const int slot = threadIdx.x / 8, unit = threadIdx.x % 8;
    u32 inputs[TOKENS / 16];
    UNROLL for (int run = 0; run < TOKENS / 16; run++)
        inputs[run] = group.row(min(16 * run + slot, group.count - 1)) / share * matrix.chunks * 8 + unit;
    int tiles[2];
    UNROLL for (int i = 0; i < 2; i++)
        tiles[i] = group.expert * matrix.tiles + out.tile(place.strip, TILES, 2 * warp_id() + i);

    const int first = matrix.chunks * place.split / place.splits;
    const int steps = matrix.chunks * (place.split + 1) / place.splits - first;
    float c[TOKENS / 8][2][4] = {};
    ROLLED for (int step = 1 - STAGES; step < steps; step++) {
        cp_wait<STAGES - 2>();
        __syncthreads();  // this step's chunk has landed, and nobody still reads the last step's
        if (const u32 next = step + STAGES - 1; next < steps) {
            Stage& stage = stages[next % STAGES];
            const int chunk = first + next;
            UNROLL for (int i = 0; i < 2; i++)
                fetch_weights<Form>(stage, 2 * warp_id() + i, matrix, tiles[i], chunk);
            UNROLL for (int run = 0; run < TOKENS / 16; run++) {
                if (16 * run < group.count)
                    cp_async(&stage.x[128 * run + swizzled(slot, unit)], x + inputs[run] + chunk * 8);
            }
        }
        cp_commit();
        if (step < 0) continue;

        const Stage& stage = stages[u32(step) % STAGES];
        Operands<Form> operands[2];
        UNROLL for (int i = 0; i < 2; i++) operands[i] = read_weights<Form>(stage, 2 * warp_id() + i);
        UNROLL for (int octet = 0; octet < TOKENS / 8; octet++) {
            if (octet % 2 == 0 && 8 * octet >= group.count) break;
            const uint4 columns[] = {read_tokens(stage, octet, 0), read_tokens(stage, octet, 1)};
            UNROLL for (int i = 0; i < 2; i++) operands[i].multiply(c[octet][i], columns);
        }
    }

    const Gain gains[] = {matrix.gain_of(tiles[0]), matrix.gain_of(tiles[1])};
    cp_wait<0>();
    __syncthreads();
    const Sums sums{reinterpret_cast<float*>(stages), TILES * TILE, 1, TILES * TILE};
    UNROLL for (int octet = 0; octet < TOKENS / 8; octet++) {
        if (octet % 2 == 0 && 8 * octet >= group.count) break;
        UNROLL for (int i = 0; i < 2; i++) {
            gains[i].apply<Form>(c[octet][i]);
            sums.put(8 * octet, (2 * warp_id() + i) * TILE, c[octet][i]);
        }
    }
    out.write<THREADS>(sums, group, place);
}
