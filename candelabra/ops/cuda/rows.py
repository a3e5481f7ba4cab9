"""The ops that treat each token alone."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from candelabra.errors import CandelabraError
from candelabra.ops.cuda.packing import Packed
from candelabra.ops.cuda.signature import Argument
from candelabra.ops.operands import Batch

if TYPE_CHECKING:
    from candelabra.ops.cuda.backend import CudaOps

THREADS = 256
PIECE = 4  # the elements that a thread moves at a time
WIDTHS = 2048, 8192, 16384  # a row gets the kernel for the first of these that holds it


def embed(ops: "CudaOps", out: Tensor, table: list[Packed], first: int, scale: float, batch: Batch) -> None:
    [matrix] = table
    tokens = batch.tokens, batch.rows, batch.last_tokens, len(batch.slots)
    _launch(ops, "embed", out, matrix.codes, matrix.codes.stride(0), first, matrix.rows, scale, *tokens)


def add_norm(
    ops: "CudaOps", out: Tensor, residual: Tensor, x: Tensor | None, scale: float, weight: Tensor, eps: float
) -> None:
    _launch(ops, "add_norm", out, residual, x, scale, weight, eps)


def gather(ops: "CudaOps", out: Tensor, x: Tensor, index: Tensor) -> None:
    _launch(ops, "gather", out, out.dtype == torch.float32, x, index)


def scatter(ops: "CudaOps", out: Tensor, x: Tensor, index: Tensor) -> None:
    _launch(ops, "scatter", x, out, index)


def _launch(ops: "CudaOps", name: str, rows: Tensor, *arguments: Argument) -> None:
    """A block for each of `rows`."""
    count, width = rows.shape
    if width % PIECE or width > WIDTHS[-1]:
        raise CandelabraError(
            f"the GPU kernels take hidden sizes that are multiples of {PIECE}, up to {WIDTHS[-1]}, "
            f"not {width}"
        )
    rounds = min(most for most in WIDTHS if width <= most) // (PIECE * THREADS)
    defines = {"BF16": ops.dtype == torch.bfloat16, "ROUNDS": rounds}
    ops.launch("rows.cu", name, defines, count, THREADS, rows, width, *arguments)
