// A tile of integer weights times int8 inputs. Each step is summed in integers, then scaled and added in floats.
//
// Inputs are taken a few at a time, as many as the registers hold sums for, and each such pass reads the whole
// tile. Every pass does the same arithmetic for an input, so an input's result does not depend on the others.
#include "steps.h"

namespace {

constexpr int FEW_ROWS = std::min(4, INTEGER_ROWS);  // there is a kernel for each number of inputs up to this
constexpr long UNPACK_FROM = 12;                     // inputs that repay unpacking a tile ahead

// What PackedSteps gives, written out once for many passes.
template <int Step, bool Wide, bool Offsets>
class UnpackedSteps {
 public:
  static constexpr int COLUMNS = Step, BITS = 2;  // few, as many passes share the fetching of the next tile
  static constexpr bool WIDE = Wide, OFFSETS = Offsets;

  template <class Steps>
  UnpackedSteps(Steps steps, long count) {
    static thread_local Scratch<Unpacked> scratch;
    Unpacked* to = scratch(count);
    for (at = to; count--; to++, steps.advance()) {
      Unpacked step;
      UNROLL for (int h = 0; h < SIDES; h++) {
        UNROLL for (int q = 0; q < Step / 4; q++) step.quads[q][h] = steps.quad(q, h);
        step.floats[0][h] = steps.scale(h);
        if (Offsets) step.floats[Offsets][h] = steps.offset(h, step.floats[0][h]);
      }
      *to = step;
    }
  }

  INLINE void advance() { at++; }
  INLINE Words quad(int q, int h) const { return at->quads[q][h]; }
  INLINE Vec scale(int h) const { return at->floats[0][h]; }
  INLINE Vec offset(int h, Vec) const { return at->floats[Offsets][h]; }

 private:
  struct Unpacked {
    Words quads[Step / 4][SIDES];
    Vec floats[1 + Offsets][SIDES];
  };
  const Unpacked* at;
};

struct Pass {
  long steps;
  const Input* inputs;
  Vec (*out)[SIDES];
  // The next tile is fetched at an even pace over all the passes, so that memory works while they compute.
  const char* ahead;
  long ahead_stride;  // bytes for each step
};

template <int M, class Steps>
__attribute__((noinline)) void multiply(const Pass& pass, Steps steps) {
  constexpr int Step = Steps::COLUMNS, LINES = (Step * TILE * (Steps::BITS + 1) / 8 + 63) / 64;
  const InputStep<Step>* x[M];
  UNROLL for (int m = 0; m < M; m++) x[m] = (const InputStep<Step>*)pass.inputs[m];
  Vec totals[M][SIDES] = {};
  const char* ahead = pass.ahead;
  for (long left = pass.steps; left--; steps.advance(), ahead += pass.ahead_stride) {
    UNROLL for (int line = 0; line < LINES; line++) __builtin_prefetch(ahead + 64 * line, 0, 2);
    Ints sums[M][SIDES];
    UNROLL for (int m = 0; m < M; m++) {
      asm("" : "+r"(x[m]));  // or GCC works out each address of the step ahead, and runs out of registers
      UNROLL for (int h = 0; h < SIDES; h++) sums[m][h] = Steps::WIDE && !WIDE_CENTRE ? Ints{} : broadcast(&x[m]->start);
    }
    UNROLL for (int q = 0; q < Step / 4; q++) {
      Words quads[SIDES];
      UNROLL for (int h = 0; h < SIDES; h++) quads[h] = steps.quad(q, h);
      UNROLL for (int m = 0; m < M; m++) {
        UNROLL for (int h = 0; h < SIDES; h++) {
          sums[m][h] = multiply_add<Steps::WIDE>(sums[m][h], quads[h], x[m]->numbers + 4 * q);
        }
      }
    }
    UNROLL for (int h = 0; h < SIDES; h++) {
      const Vec scale = steps.scale(h), offset = steps.offset(h, scale);
      UNROLL for (int m = 0; m < M; m++) {
        if (Steps::OFFSETS) totals[m][h] = fma(offset, splat(x[m]->sum), totals[m][h]);
        totals[m][h] = fma(to_float(lane_sums<Steps::WIDE>(sums[m][h])), scale * x[m]->scale, totals[m][h]);
      }
    }
    UNROLL for (int m = 0; m < M; m++) x[m]++;
  }
  UNROLL for (int m = 0; m < M; m++) {
    UNROLL for (int h = 0; h < SIDES; h++) pass.out[m][h] = totals[m][h];
  }
}

}  // namespace

void multiply_integer_tile(Tile tile, Tile next, const Input* inputs, long count, TileResult& out) {
  with_steps(tile, [&](const auto packed) {
    using Packed = decltype(packed);
    Pass pass{tile.part->columns / Packed::COLUMNS, inputs, out, next.data, 0};
    const long share = ceil_div(next.part->tile_bytes, count);  // of the next tile, for each input
    auto run = [&](auto rows, auto steps) {
      pass.ahead_stride = ceil_div(share * rows, pass.steps);
      multiply<rows>(pass, steps);
      pass.inputs += rows, pass.out += rows, pass.ahead += share * rows, count -= rows;
    };
    if constexpr (UNPACKED_ROWS > 0 && Packed::BITS < 8) {
      if (count >= UNPACK_FROM) {
        const UnpackedSteps<Packed::COLUMNS, Packed::WIDE, Packed::OFFSETS> unpacked(packed, pass.steps);
        while (count >= UNPACKED_ROWS) run(Constant<UNPACKED_ROWS>{}, unpacked);
      }
    }
    while (count >= INTEGER_ROWS) run(Constant<INTEGER_ROWS>{}, packed);
    in_runs<FEW_ROWS>(count, [&](long, auto rows) { run(rows, packed); });
  });
}
