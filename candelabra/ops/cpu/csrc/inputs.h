// An input for integer weights: int8 numbers, with a scale for every 32 columns, or 16 if the weights' is finer.
#pragma once

#include "tile.h"

// Where each array begins, in bytes. The numbers come first, in the order of the codes' quads.
struct InputLayout {
  long span;    // columns that share a scale
  long starts;  // for each step, what its sum starts from, which takes the codes' centre off it
  long scales;  // floats
  long sums;    // if the weights have offsets, a float for each group: the sum of its rounded inputs
  long end;

  explicit InputLayout(const Part& part)
      : span(part.subscales && part.block % 32 == 0 ? 32 : part.step()),
        starts(part.columns),
        scales(starts + 4 * (part.columns / part.step())),
        sums(scales + 4 * (part.columns / span)),
        end(sums + (part.has_offsets() ? 4 * (part.columns / part.group) : 0)) {}
};
