"""The gated delta rule: one launch for the sequences with one new token, three for the others."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError
from candelabra.limits import MAX_DRAFTS, NULL
from candelabra.ops.operands import Batch, DeltaNet

if TYPE_CHECKING:
    from candelabra.ops.cuda.backend import CudaOps

HEAD_SIZES = 64, 128
THREADS = 128
CHUNK = 16  # tokens
SCAN_ROWS = 64  # of a head's state, in one block
RECIPE_BYTES = 80


def delta_net(
    ops: "CudaOps",
    out: Tensor,
    x: Tensor,
    layer: DeltaNet,
    window: Tensor,
    state: Tensor,
    batch: Batch,
    pending: Tensor | None,
) -> None:
    if layer.dim not in HEAD_SIZES:
        raise CandelabraError(f"the GPU kernels take DeltaNet heads of size {HEAD_SIZES}, not {layer.dim}")
    defines = {"BF16": ops.dtype == torch.bfloat16, "DIM": layer.dim, "NULL_SLOT": NULL}
    heads, singles = layer.value_heads, batch.singles
    inputs = x, x.stride(0), layer.key_heads, heads
    weights, norm = (layer.conv, layer.decay, layer.dt_bias), (layer.norm, layer.eps)
    tables = batch.positions, batch.rows, batch.slots

    if singles:
        most = 0 if batch.depths is None else MAX_DRAFTS
        fewest = ceil_div(singles, 1 + most)  # of the tokens that are real: the blocks of drafts are idle
        slices = _slices(layer.dim, heads * fewest, ops.gpu.multiprocessors)
        grid, shared = (slices, heads, singles), 4 * (1 + 2 * most) * (2 * layer.dim + layer.dim // slices)
        unnormed = ops.buffer("delta unnormed", singles, heads, layer.dim, dtype=torch.float32)
        scratch = unnormed, ops.counters(singles * layer.key_heads)
        drafts = batch.depths, batch.folds, pending, MAX_DRAFTS
        arguments = out, *inputs, *weights, *norm, window, state, *tables, *drafts, *scratch
        ops.launch("delta_decode.cu", "delta_decode", defines, grid, THREADS, *arguments, shared=shared)

    if sequences := len(batch.starts) - 1 - singles:
        file = "delta_prefill.cu"
        mixed = ops.buffer("delta mixed", len(x), layer.conv.shape[1])
        recipes = ops.buffer("delta recipes", len(x), heads, RECIPE_BYTES, dtype=torch.uint8)
        chunks = mixed, recipes, batch.starts[singles:], *inputs
        grid = ceil_div(batch.longest, CHUNK), layer.key_heads, sequences
        ops.launch(file, "delta_prepare", defines, grid, THREADS, *chunks, *weights, window, *tables)
        grid = layer.dim // SCAN_ROWS, heads, sequences
        ops.launch(file, "delta_scan", defines, grid, THREADS, out, *chunks, window, state, *tables)
        grid = len(x) - singles, ceil_div(32 * heads, THREADS), 1
        ops.launch(file, "delta_finish", defines, grid, THREADS, out, singles, *inputs, *norm)


def _slices(dim: int, states: int, multiprocessors: int) -> int:
    """How many decode blocks share a head's state. Each repeats the convolution, so fewer is less work."""
    rows = dim
    while rows > 16 and states * dim // rows < 8 * multiprocessors:  # a block takes 16 rows at once
        rows //= 2
    while rows > 4 and states * dim // rows < multiprocessors:  # a warp takes 4, and the others then idle
        rows //= 2
    return dim // rows
