#include "inputs.h"

#include "codes.h"

namespace {

// `columns` has the sums of a step's numbers, by their column's place in a vector.
template <bool EvenFirst>
INLINE int32_t start_of_step(Vec columns, int centre) {
  if (SIGNED_CODES && centre == 128) return 0;
  if (!SHORT_SUMS) return -centre * int(sum(columns));
  // One short sum takes the first two bytes of each quad, and one the other two.
  Ints x = __builtin_convertvector(columns, Ints);
  int a = x[0] + x[1], b = x[2] + x[3], c = x[4] + x[5], d = x[6] + x[7];
  int factor = centre == 128 ? -8 : -centre;  // a whole byte is multiplied nibble by nibble
  return uint16_t(factor * (a + (EvenFirst ? b : c))) | uint32_t(factor * (d + (EvenFirst ? c : b))) << 16;
}

template <bool EvenFirst, int Step>
void round_input(const Part& part, const float* x, char* room) {
  const InputLayout layout(part);
  const long columns = part.columns, group = part.group, centre = centre_of(part.kind);
  const bool has_offsets = part.has_offsets();
  auto starts = (int32_t*)(room + layout.starts);
  auto scales = (float*)(room + layout.scales), sums = (float*)(room + layout.sums);
  Vec group_sum = {};
  for (long k = 0, group_end = group; k < columns;) {
    const long end = k + layout.span;
    Vec size = {}, nans = {};
    for (long i = k; i < end; i += Step) {
      Vec step_size = {};
      UNROLL for (int j = 0; j < Step; j += LANES) step_size = max(step_size, abs(load(x + i + j)));
      size = max(size, step_size);
    }
    const float scale = largest(size) / 127, inverse = scale > 1e-30f ? 1 / scale : 0;
    for (; k < end; k += Step) {
      Vec step_sum = {};
      UNROLL for (int j = 0; j < Step; j += LANES) {
        Vec whole = round(load(x + k + j) * inverse);
        store_inputs<EvenFirst>((int8_t*)room + k + j, whole);
        step_sum += whole;
      }
      *starts++ = start_of_step<EvenFirst>(step_sum, centre);
      nans += step_sum;
      if (!has_offsets) continue;
      group_sum = fma(step_sum, splat(scale), group_sum);
      if (k + Step == group_end) *sums++ = sum(group_sum), group_sum = Vec{}, group_end += group;
    }
    *scales++ = any(nans != nans) ? __builtin_nanf("") : scale;  // so a NaN input reaches every output
  }
}

}  // namespace

long input_bytes(const Part& part) {
  if (!part.integer()) return part.perm ? 4 * part.columns : 0;
  return ceil_div(InputLayout(part).end, 64) * 64;
}

bool same_input(const Part& a, const Part& b) {
  return a.kind == b.kind && a.columns == b.columns && a.group == b.group && a.block == b.block &&
         !a.subscales == !b.subscales && a.has_offsets() == b.has_offsets() && a.perm == b.perm;
}

Input prepare_input(const Part& part, long expert, const float* x, char* room) {
  if (part.perm) {
    static thread_local Scratch<float> scratch;
    float* permuted = part.integer() ? scratch(part.columns) : (float*)room;
    const int32_t* perm = part.perm + expert * part.columns;
    for (long k = 0; k < part.columns; k++) permuted[k] = perm[k] < 0 ? 0 : x[perm[k]];
    x = permuted;
  }
  if (!part.integer()) return x;
  const bool wide = part.step() == 32;
  if (part.kind == INT8) (wide ? round_input<false, 32> : round_input<false, 16>)(part, x, room);
  if (part.kind != INT8) (wide ? round_input<true, 32> : round_input<true, 16>)(part, x, room);
  return room;
}
