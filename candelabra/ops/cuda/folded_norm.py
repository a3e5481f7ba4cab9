"""A norm that the next product makes for itself: see kernels/folded_norm.cuh."""

from typing import NamedTuple

import torch
from torch import Tensor

from candelabra.ops.cuda.context import CudaContext
from candelabra.ops.interface import AddNorm

MAX_TOKENS = 4
MAX_BYTES = 41 << 10  # of a block's shared memory: 4 tokens of 5,120
ROW_PADDING = 64  # bytes after each row there


class FoldedNorm(NamedTuple):
    norm: AddNorm
    total: Tensor  # [T, H] fp32: gets the residual plus the update


def fits(x: Tensor, most_tokens: int) -> bool:
    return len(x) <= min(most_tokens, MAX_TOKENS) and shared_bytes(x) <= MAX_BYTES


def shared_bytes(x: Tensor) -> int:
    return x.nbytes + ROW_PADDING * len(x)


def fold(ops: CudaContext, norm: AddNorm) -> FoldedNorm:
    """Two buffers take turns to hold the residual, as a kernel cannot write the one that it reads."""
    tokens, width = norm.residual.shape
    first, second = ops.buffer("folded norm", 2, MAX_TOKENS, width, dtype=torch.float32)[:, :tokens]
    return FoldedNorm(norm, second if norm.residual.data_ptr() == first.data_ptr() else first)
