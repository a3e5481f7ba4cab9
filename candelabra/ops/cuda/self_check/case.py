"""A case is one op at one of the model's shapes. It makes its own seeded operands, on whichever backend."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from candelabra.ops.interface import Ops

# A large step repeats this many tokens, so the reference computes no more. It is a prime, so no tile of a
# kernel lines up with it, and a token that is taken for another shows.
DISTINCT_TOKENS = 19
# The largest error allowed, over the largest output. Right kernels stay under half of it.
TOLERANCES = {torch.bfloat16: 0.03, torch.float16: 0.005}


class Case(ABC):
    """Subclasses are frozen dataclasses, so that layers of one shape make one case."""

    @abstractmethod
    def outputs(self, ops: Ops, sizes: Sequence[int]) -> Iterator[Tensor]:
        """Yield what the op writes. An op whose kernels depend on a step's tokens runs at each of `sizes`."""

    def tolerance(self, dtype: torch.dtype) -> float:
        return TOLERANCES[dtype]


def repeat_rows(x: Tensor, count: int) -> Tensor:  # [R, ...] -> [count, ...]
    return x[torch.arange(count) % len(x)]
