// Defines: FORM, UP_FORM, RIDER_FORM, TOKENS. The grid is (strips, splits of K, groups).
//
// A rider is a smaller matrix of another form with the same inputs, such as DeltaNet's gates beside quantized
// queries. It gets the first strips, and so needs no launch of its own.
#include "folded_norm.cuh"

constexpr bool HAS_RIDER = EXISTS<RIDER_FORM>;

// With three blocks on each multiprocessor, a matrix of 5,120 rows is one wave and has no slow tail.
template <class Form> constexpr bool IS_LIGHT = Form::IS_SCALED * Form::SPANS < 4 && !Form::HAS_MINIMUMS;
constexpr bool IS_LEAN =
    TOKENS == 8 && IS_LIGHT<FORM> && IS_LIGHT<UP_FORM> && IS_LIGHT<RIDER_FORM> && __CUDA_ARCH__ >= 800;
constexpr int REGISTERS = IS_LEAN ? 80 : 128;

KERNEL(DECODE_THREADS, IS_LEAN ? 3 : 2)
decode_matmul(Output out, Matrix matrix, act* x, int tokens, const int* groups, u32 share, int tiles,
              FoldedNorm norm, Matrix up, Output rider_out, Matrix rider, int rider_strips,
              u32 prefetched,  // bytes for each warp
              Upcoming upcoming) {  // a stack, of which each group asks for its own expert
    __shared__ __align__(16) float sums[TOKENS * DECODE_WARPS * TILE];
    const int width = matrix.chunks * CHUNK;
    const bool rides = HAS_RIDER && blockIdx.x < rider_strips;
    Place place = place_in_grid();
    if (HAS_RIDER && !rides) place.strip -= rider_strips;
    const Strip<FORM, UP_FORM> strip{out, matrix, tiles, place, &up};
    if (!groups && !rides) strip.prefetch(prefetched);
    norm.prefetch_weight(width);
    wait_for_inputs();

    const Group<TOKENS> group(groups, blockIdx.z, tokens);
    if (!group.count) return;
    if (groups) {
        strip.prefetch(prefetched, group.expert);
        upcoming.prefetch_share(blockIdx.y * gridDim.x + blockIdx.x, gridDim.y * gridDim.x, group.expert);
    }
    const Inputs inputs = norm.inputs(x, share, tokens, width, blockIdx.x + blockIdx.y == 0);
    if (rides) Strip<RIDER_FORM>{rider_out, rider, tiles, place}.multiply<REGISTERS>(sums, inputs, group);
    else strip.multiply<REGISTERS, !HAS_RIDER && !EXISTS<UP_FORM>>(sums, inputs, group);
}
