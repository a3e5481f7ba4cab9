// The matrix product for up to TOKENS (8 or 16) tokens, which is bound by memory.
//
// Each weight goes once from global memory into the registers of the one lane that needs it. A warp keeps a
// ring of chunks in flight, and refills a place as soon as it has used it: loads that cross a loop's end are
// the only ones that the compiler cannot sink to their first use. Activations ride in the same ring. Nothing
// in the loop waits for another warp.
//
// The arithmetic is on the tensor cores, where eight tokens cost what one does and one token's sums never
// meet another's. With K split by the matrix's shape alone, a token gets the same bits in any batch.
#pragma once
#include "product.cuh"

constexpr int OCTETS = TOKENS / 8;
constexpr int DECODE_WARPS = 8, DECODE_THREADS = 32 * DECODE_WARPS;

// Rows of activations, in global or shared memory. A group's slot reads row `group.row(slot) / share`.
struct Inputs {
    const act* rows;
    u32 share = 1;
    int padding = 0;  // after each row, in units of 16 bytes
};

// A lane's place in a tile and in its tokens.
template <class Form> struct Cursor {
    static constexpr int STEP = Form::SPANS ? CHUNK_UNITS<Form> : 8;  // from a chunk's codes to the next's

    struct Loaded {
        Chunk<Form> weights;
        uint4 x[OCTETS][2];
    };

    const Matrix& matrix;
    int chunk;
    const uint4 *codes, *x[OCTETS];
    u32 scales;

    // Lanes past the group repeat its last slot.
    DEVICE Cursor(const Matrix& matrix, int tile, int chunk, Inputs inputs, const Group<TOKENS>& group)
        : matrix(matrix), chunk(chunk) {
        const int g = lane_id() / 4, t = lane_id() % 4;
        const int mine = Form::SPANS ? lane_id() : g * matrix.chunks * 8 + t;
        codes = matrix.codes_of<Form>(tile) + (chunk * STEP + mine);
        scales = matrix.first_scales(tile);
        UNROLL for (int o = 0; o < OCTETS; o++) {
            const u32 row = group.row(min(8 * o + g, group.count - 1)) / inputs.share;
            const u32 pitch = matrix.chunks * 8 + inputs.padding;
            x[o] = reinterpret_cast<const uint4*>(inputs.rows) + (row * pitch + chunk * 8 + t);
        }
    }

    DEVICE void load(Loaded& to, int ahead) const {
        if constexpr (Form::SPANS > 0) {
            matrix.load(to.weights, codes + ahead * STEP, scales, chunk + ahead);
        } else {
            UNROLL for (int i = 0; i < 4; i++) {
                const uint4* row = codes + i % 2 * 64 * matrix.chunks;  // g or g + 8
                to.weights.codes[i] = load16_once(row + (ahead * STEP + i / 2 * 4));
            }
        }
        UNROLL for (int i = 0; i < 2 * OCTETS; i++) to.x[i / 2][i % 2] = x[i / 2][8 * ahead + i % 2 * 4];
    }

    DEVICE void advance(int chunks) {
        chunk += chunks, codes += chunks * STEP;
        UNROLL for (int o = 0; o < OCTETS; o++) x[o] += 8 * chunks;
    }
};

// The chunks that fit in a thread's registers without spills. It has no effect on results.
// A form is alone if its kernel multiplies no other.
template <class Form> DEVICE constexpr int ring_depth(int registers, bool is_alone) {
    constexpr int SUMS = Form::IS_SCALED * Form::SPANS;  // each needs an accumulator of its own
    if (Form::HAS_MINIMUMS && OCTETS == 2) return is_alone && SUMS < 4 && __CUDA_ARCH__ >= 800 ? 2 : 1;
    if (__CUDA_ARCH__ < 800) return SUMS < (__CUDA_ARCH__ < 750 ? 2 : 4) ? 2 : 1;  // hungrier mmas
    if (SUMS == 4) return Form::BITS + 4 * OCTETS < 16 ? 2 : 1;
    registers -= Form::HAS_MINIMUMS * 32 + Form::HAS_LEVELS * 8;  // for the sums of x, and for the table
    const int scaling = Form::IS_SCALED * BLOCKS<Form> * SCALE_WORDS<Form> + SUBSCALE_WORDS<Form>;
    const int each = Form::BITS + scaling + Form::HAS_BYTES * BYTES<Form> + 8 * OCTETS;
    const int fitting = (registers - 16 - 20 * OCTETS) / each;
    return fitting < 2 ? 2 : fitting < 4 ? fitting : 4;
}

// Add the chunks from the cursor's to `end`.
template <int DEPTH, class Form>
DEVICE void multiply_chunks(float (&c)[OCTETS][4], Cursor<Form> cursor, int end) {
    typename Cursor<Form>::Loaded ring[DEPTH] = {};
    UNROLL for (int d = 0; d < DEPTH; d++) {
        if (cursor.chunk + d < end) cursor.load(ring[d], d);
    }
    ROLLED for (; cursor.chunk < end; cursor.advance(DEPTH)) {
        UNROLL for (int d = 0; d < DEPTH; d++) {
            const int left = end - cursor.chunk;
            if (d >= left) return;
            const Operands<Form> operands = unpack(ring[d].weights, cursor.matrix.levels);
            UNROLL for (int o = 0; o < OCTETS; o++) operands.multiply(c[o], ring[d].x[o]);
            if (DEPTH + d < left) cursor.load(ring[d], DEPTH + d);
        }
    }
}

// The columns of one tile that a warp multiplies.
struct Slice {
    int tile, first, end;  // the last two count chunks

    // Part `index` of `count`, which is a power of two.
    DEVICE Slice(const Matrix& matrix, int expert, int own_tile, int index, int count)
        : tile(expert * matrix.tiles + own_tile), first(matrix.chunks * index >> log2_of(count)),
          end(matrix.chunks * (index + 1) >> log2_of(count)) {}
};

// Ask for the first `prefetched` bytes of a slice, and for its tile's scales. 1 or 32 `lanes` call this.
template <class Form>
DEVICE void prefetch_slice(const Matrix& matrix, Slice slice, u32 prefetched, int lane, int lanes) {
    const uint4* codes = matrix.codes_of<Form>(slice.tile) + slice.first * Cursor<Form>::STEP;
    const u32 bytes = min((slice.end - slice.first) * 16 * CHUNK_UNITS<Form>, prefetched);
    if constexpr (Form::SPANS == 0) {  // the rows lie apart
        ROLLED for (int row = lane; row < TILE; row += lanes)
            prefetch(codes + row * matrix.chunks * 8, bytes / TILE);
    } else {
        prefetch(codes, bytes, lane, lanes);
        if (slice.first) return;
        const u32 at = 8 * slice.tile * matrix.blocks, words = SCALE_WORDS<Form>;
        if (Form::IS_SCALED) prefetch(matrix.scales + at * words, 32 * words * matrix.blocks, lane, lanes);
        if (Form::HAS_BYTES) prefetch(matrix.bytes + at, 16 * matrix.blocks, lane, lanes);
    }
}

// One warp: c [octet][16 rows, 8 tokens], which starts as zeros, becomes the slice times x.
template <int REGISTERS, class Form, bool IS_ALONE = false>
DEVICE void multiply_slice(float (&c)[OCTETS][4], const Matrix& matrix, Slice slice, Inputs x,
                           const Group<TOKENS>& group) {
    const Gain gain = matrix.gain_of(slice.tile);  // asked early, so that nothing waits for it
    const Cursor<Form> cursor(matrix, slice.tile, slice.first, x, group);
    multiply_chunks<ring_depth<Form>(REGISTERS, IS_ALONE)>(c, cursor, slice.end);
    UNROLL for (int o = 0; o < OCTETS; o++) gain.apply<Form>(c[o]);
}

// One block's work: a strip of 1, 2, 4 or 8 `tiles`. The warps that share a tile split its columns.
// An up projection of another form than its gate is a matrix of its own, which half of the warps take.
template <class Form, class UpForm = Absent> struct Strip {
    const Output& out;
    const Matrix& matrix;
    int tiles;
    Place place;
    const Matrix* up = nullptr;

    DEVICE int slices() const { return DECODE_WARPS >> log2_of(tiles); }
    DEVICE bool takes_up() const { return EXISTS<UpForm> && warp_id() & tiles / 2; }

    DEVICE Slice own_slice(int expert) const {
        const int tile = out.tile(place.strip, tiles, warp_id() & (tiles - 1)) - takes_up() * matrix.tiles;
        const int index = place.split * slices() + (warp_id() >> log2_of(tiles));
        return {matrix, expert, tile, index, place.splits * slices()};
    }

    DEVICE void prefetch(u32 prefetched, int expert = 0) const {
        if (!prefetched) return;
        if (takes_up()) prefetch_slice<UpForm>(*up, own_slice(expert), prefetched, lane_id(), 32);
        else prefetch_slice<Form>(matrix, own_slice(expert), prefetched, lane_id(), 32);
    }

    template <int REGISTERS, bool IS_ALONE = false>
    DEVICE void multiply(float* shared, Inputs x, const Group<TOKENS>& group) const {
        float c[OCTETS][4] = {};
        if (takes_up()) multiply_slice<REGISTERS, UpForm>(c, *up, own_slice(group.expert), x, group);
        else multiply_slice<REGISTERS, Form, IS_ALONE>(c, matrix, own_slice(group.expert), x, group);
        const Sums sums{shared, DECODE_WARPS * TILE, slices(), tiles * TILE};
        UNROLL for (int o = 0; o < OCTETS; o++) sums.put(8 * o, warp_id() * TILE, c[o]);
        out.write<DECODE_THREADS>(sums, group, place);
    }
};
