// The matrix product for many tokens, dense or grouped by expert.
// Defines: FORM, and the fields of `BatchShape` in batch_matmul.py: TOKENS, PASS, STAGES, RESIDENT.
//
// A block multiplies 128 rows by up to TOKENS tokens, PASS chunks at a time, while cp.async brings the next
// STAGES - 1 passes into shared memory, still packed. Each warp owns two tiles for all the tokens, so a
// weight is unpacked once and feeds many mmas, and each read of activations feeds two tiles. Tokens that a
// group lacks are mostly neither copied nor multiplied: most experts get few.
//
// Tensor cores wait whenever their warp issues something else. So every address is made before the loop and
// only advanced in it, and a pass of two chunks, which must share their scales, applies those once.
#include "product.cuh"

using Form = FORM;
constexpr int WARPS = 4, THREADS = 32 * WARPS, OWN_TILES = 2, TILES = OWN_TILES * WARPS;
constexpr int LOADS = Form::BITS / 4;  // of 16 bytes, for a lane's share of a chunk
constexpr int UNITS = CHUNK_UNITS<Form>, TAIL = UNITS - 32 * LOADS;
static_assert(PASS == 1 || Form::SPANS == 1 && !Form::HAS_MINIMUMS);

// What a tile has for a block, in pieces of 16 bytes: its scales, and either their minimums or its bytes.
constexpr int SCALE_PIECES = 2 * SCALE_WORDS<Form>, PIECES = SCALE_PIECES + !Form::HAS_MINIMUMS;
using Scaling = uint4[PIECES];
using Scales = Words<SCALE_WORDS<Form>>;  // of one lane

struct Stage {  // `BatchShape.of` knows its size
    uint4 x[PASS][TOKENS * 8];
    uint4 codes[TILES][PASS][UNITS];
    Scaling scaling[TILES][BLOCKS<Form>];
};

DEVICE int first_tile() { return OWN_TILES * warp_id(); }  // of this warp, in the block

// Where 16-byte unit `unit` of a 128-byte row lies. Both one unit of 8 rows (ldmatrix) and four units of two
// neighbouring rows (a quarter warp's 16-byte loads) then cover all banks.
DEVICE int swizzled(int row, int unit) { return row * 8 + (unit ^ (row % 2 * 4 + row / 2 % 4)); }

// Where something of this thread's lies in any stage. The shuffle hides where the offset came from, or the
// compiler would save a register and work it out from the thread's index in every pass.
template <class T> struct Within {
    u32 offset;

    DEVICE Within(const Stage& stage, const T* place)
        : offset(__shfl_sync(ALL_LANES, int((const char*)place - (const char*)&stage), lane_id())) {}
    DEVICE T* operator()(Stage& stage) const { return reinterpret_cast<T*>((char*)&stage + offset); }
};

// A lane's part in copying its warp's tiles, a pass after another.
struct WeightCopier {
    static constexpr int STEP = Form::SPANS ? UNITS : 8;  // from a chunk's codes to the next's

    const Matrix& matrix;
    const uint4 *codes[OWN_TILES], *scaling = nullptr;  // a lane for each 16 bytes of the warp's `Scaling`s
    u32 scaling_step, column;
    Within<uint4> own_codes, own_scaling;

    DEVICE WeightCopier(const Stage& stage, const Matrix& matrix, const int (&tiles)[OWN_TILES], int chunk)
        : matrix(matrix),
          own_codes(stage, stage.codes[first_tile()][0] + (Form::SPANS ? lane_id() : 0)),
          own_scaling(stage, stage.scaling[first_tile()][0] + lane_id()) {
        const int lane = lane_id(), mine = Form::SPANS ? lane : lane / 8 * matrix.chunks * 8 + lane % 8;
        const int piece = lane % PIECES;
        const bool of_scales = piece < SCALE_PIECES, exists = of_scales ? Form::IS_SCALED : Form::HAS_BYTES;
        scaling_step = of_scales ? SCALE_PIECES : 1;
        column = chunk * CHUNK + lane / PIECES % BLOCKS<Form> * CHUNK / BLOCKS<Form>;
        UNROLL for (int i = 0; i < OWN_TILES; i++) {
            codes[i] = matrix.codes_of<Form>(tiles[i]) + (chunk * STEP + mine);
            if (lane / (PIECES * BLOCKS<Form>) != i || !exists) continue;
            const u32 at = 8 * tiles[i] * matrix.blocks;
            const u32* scales = matrix.scales + at * SCALE_WORDS<Form>;
            if (of_scales) scaling = reinterpret_cast<const uint4*>(scales) + piece;
            else scaling = reinterpret_cast<const uint4*>(matrix.bytes + at);
        }
    }

    DEVICE void start(Stage& stage) {
        const int lane = lane_id();
        UNROLL for (int i = 0; i < OWN_TILES; i++) {
            UNROLL for (int load = 0; load < PASS * LOADS; load++) {
                const int p = load / LOADS, j = load % LOADS;
                const int to = Form::SPANS ? 32 * j : swizzled(4 * j + lane / 8, lane % 8);
                const uint4* from = codes[i] + (Form::SPANS ? 32 * j : 32 * j * matrix.chunks);
                uint4* chunk = own_codes(stage) + UNITS * (PASS * i + p);
                cp_async(chunk + to, from + p * STEP);
                if (TAIL && lane < TAIL) cp_async(chunk + 32, from + p * STEP + 32);
            }
            codes[i] += PASS * STEP;
        }
        if (Form::SPANS && scaling)
            cp_async(own_scaling(stage), scaling + __umulhi(column, matrix.reciprocal) * scaling_step);
        column += PASS * CHUNK;
    }
};

// A thread's part in copying the tokens: one unit of one token in each run of 16. Slots past the group repeat
// its last token.
struct TokenCopier {
    const uint4* rows[TOKENS / 16];
    int count;
    Within<uint4> own;

    DEVICE TokenCopier(const Stage& stage, const uint4* x, u32 pitch, u32 share, const Group<TOKENS>& group)
        : count(group.count), own(stage, stage.x[0] + swizzled(threadIdx.x / 8, threadIdx.x % 8)) {
        const int slot = threadIdx.x / 8, unit = threadIdx.x % 8;
        UNROLL for (int run = 0; run < TOKENS / 16; run++)
            rows[run] = x + (group.row(min(16 * run + slot, count - 1)) / share * pitch + unit);
    }

    DEVICE void start(Stage& stage) {
        UNROLL for (int run = 0; run < TOKENS / 16; run++) {
            UNROLL for (int p = 0; p < PASS; p++) {
                uint4* to = own(stage) + 8 * TOKENS * p + THREADS * run;
                if (run == 0 || 16 * run < count) cp_async(to, rows[run] + 8 * p);
            }
            rows[run] += 8 * PASS;
        }
    }
};

// Spelled out, as the compiler would cut some of these loads in two, which then meet in the banks.
DEVICE uint4 load16_shared(const uint4* from) {
    uint4 v;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(shared_address(from))
                 : "memory");
    return v;
}

// A lane's part in reading a stage that has landed.
struct Reader {
    Within<uint4> codes, tokens[2];
    Within<Scales> scales;
    const LevelTable& levels;

    DEVICE Reader(const Stage& stage, const LevelTable& levels)
        : codes(stage, stage.codes[first_tile()][0] + (Form::SPANS ? lane_id() : 0)),
          tokens{{stage, stage.x[0] + token_unit(0)}, {stage, stage.x[0] + token_unit(1)}},
          scales(stage, reinterpret_cast<const Scales*>(stage.scaling[first_tile()]) + lane_id() / 4),
          levels(levels) {}

    // In half `h` of a chunk of 8 tokens. The lane gets the columns in the order that `weights` gives them.
    static DEVICE int token_unit(int h) {
        const int lane = lane_id();
        return Form::SPANS ? swizzled(lane / 4, 4 * h + lane % 4) : swizzled(lane % 8, 4 * h + lane / 8);
    }

    // Chunk `p` of the pass, for the warp's tile `i`.
    template <class F> DEVICE Operands<F> weights(Stage& stage, int i, int p) const {
        const int lane = lane_id();
        const uint4* own = codes(stage) + UNITS * (PASS * i + p);
        if constexpr (F::SPANS == 0) {
            Operands<F> operands;
            UNROLL for (int m = 0; m < 4; m++)
                ldmatrix(operands.a[m], own + swizzled(lane % 16, 2 * m + lane / 16));
            return operands;
        } else {
            Chunk<F> chunk = {};
            UNROLL for (int j = 0; j < LOADS; j++) chunk.codes[j] = load16_shared(own + 32 * j);
            chunk.template load_tail<false>(own - lane);
            UNROLL for (int b = 0; b < F::IS_SCALED * BLOCKS<F>; b++)
                chunk.scales[b] = scales(stage)[(i * BLOCKS<F> + b) * sizeof(Scaling) / sizeof(Scales)];
            UNROLL for (int h = 0; h < F::HAS_BYTES * BYTES<F>; h++) {
                const Scaling& scaling = stage.scaling[first_tile() + i][own_span<F>(h) % BLOCKS<F>];
                chunk.bytes[h] = reinterpret_cast<const unsigned short*>(scaling + SCALE_PIECES)[lane / 4];
            }
            return unpack(chunk, levels);
        }
    }

    DEVICE uint4 half_chunk(Stage& stage, int p, int octet, int h) const {
        const uint4* own = tokens[h](stage) + 8 * (TOKENS * p + 8 * octet);
        if constexpr (Form::SPANS > 0) return *own;
        u32 b[4];
        ldmatrix(b, own);
        return {b[0], b[1], b[2], b[3]};
    }
};

using Accumulators = float[TOKENS / 8][OWN_TILES][4];

// A quarter of a full tile's tokens are multiplied or skipped together, and half of a small one's.
constexpr int OCTETS_AT_ONCE = TOKENS > 16 ? 2 : 1;

DEVICE void multiply_pass(Accumulators& c, const Reader& read, Stage& stage, int tokens) {
    Operands<Form> operands[OWN_TILES][PASS];
    UNROLL for (int i = 0; i < OWN_TILES; i++)
        UNROLL for (int p = 0; p < PASS; p++) operands[i][p] = read.weights<Form>(stage, i, p);
    UNROLL for (int octet = 0; octet < TOKENS / 8; octet++) {
        if (octet && octet % OCTETS_AT_ONCE == 0 && 8 * octet >= tokens) break;
        uint4 x[PASS][2];
        UNROLL for (int p = 0; p < PASS; p++)
            UNROLL for (int h = 0; h < 2; h++) x[p][h] = read.half_chunk(stage, p, octet, h);
        UNROLL for (int i = 0; i < OWN_TILES; i++) {
            if constexpr (PASS > 1 && Form::IS_SCALED) {
                float part[4] = {};
                UNROLL for (int p = 0; p < PASS; p++)
                    UNROLL for (int h = 0; h < 2; h++) operands[i][p].multiply_half(part, h, x[p][h]);
                operands[i][0].add_scaled(c[octet][i], part, 0);
            } else {
                UNROLL for (int p = 0; p < PASS; p++) operands[i][p].multiply(c[octet][i], x[p]);
            }
        }
    }
}

// The grid is (strips, splits of K, groups) for experts, and (groups, splits of K, strips) for a dense
// matrix. Blocks that run together then share what would be read again: an expert's tokens, or dense rows.
KERNEL(THREADS, RESIDENT)
batch_matmul(Output out, Matrix matrix, const uint4* x, int tokens, const int* groups, u32 share) {
    extern __shared__ __align__(128) Stage stages[];
    wait_for_inputs();
    const Group<TOKENS> group(groups, groups ? blockIdx.z : blockIdx.x, tokens);
    if (!group.count) return;
    Place place = place_in_grid();
    if (!groups) place.strip = blockIdx.z;

    int tiles[OWN_TILES];
    UNROLL for (int i = 0; i < OWN_TILES; i++)
        tiles[i] = group.expert * matrix.tiles + out.tile(place.strip, TILES, first_tile() + i);
    const int first = matrix.chunks / PASS * place.split / place.splits;
    const int passes = matrix.chunks / PASS * (place.split + 1) / place.splits - first;
    WeightCopier weights(*stages, matrix, tiles, first * PASS);
    TokenCopier inputs(*stages, x + 8 * first * PASS, 8 * matrix.chunks, share, group);
    ROLLED for (int pass = 0; pass < STAGES - 1; pass++) {
        if (pass < passes) weights.start(stages[pass]), inputs.start(stages[pass]);
        cp_commit();
    }

    const Reader reader(*stages, matrix.levels);
    Accumulators c = {};
    u32 ready = 0, vacant = STAGES - 1;
    ROLLED for (int left = passes; left; left--) {
        cp_wait<STAGES - 2>();
        __syncthreads();  // this pass has landed, and nobody still reads the last
        if (left >= STAGES) weights.start(stages[vacant]), inputs.start(stages[vacant]);
        cp_commit();
        multiply_pass(c, reader, stages[ready], group.count);
        vacant = ready;
        ready = ready == STAGES - 1 ? 0 : ready + 1;
    }

    const Gain gains[] = {matrix.gain_of(tiles[0]), matrix.gain_of(tiles[1])};
    cp_wait<0>();
    __syncthreads();
    const Sums sums{reinterpret_cast<float*>(stages), TILES * TILE, 1, TILES * TILE};
    UNROLL for (int octet = 0; octet < TOKENS / 8; octet++) {
        if (octet % 2 == 0 && 8 * octet >= group.count) break;
        UNROLL for (int i = 0; i < OWN_TILES; i++) {
            gains[i].apply<Form>(c[octet][i]);
            sums.put(8 * octet, (first_tile() + i) * TILE, c[octet][i]);
        }
    }
    out.write<THREADS>(sums, group, place);
}
