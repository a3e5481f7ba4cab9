"""The gated delta rule: one launch for the sequences with one new token, three for the others."""

from typing import Any

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError
from candelabra.limits import MAX_DRAFTS, NULL
from candelabra.ops.cuda.context import CudaContext
from candelabra.ops.cuda.prefetch import upcoming_matrix
from candelabra.ops.operands import Batch, DeltaNet

HEAD_SIZES = 64, 128
THREADS = 128
CHUNK = 16  # tokens
SCAN_ROWS = 64  # of a head's state, in one block
RECIPE_BYTES = 80


def delta_net(
    ops: CudaContext,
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
    defines = ops.defines(DIM=layer.dim, NULL_SLOT=NULL)
    heads, singles = layer.value_heads, batch.singles
    inputs: dict[str, Any] = {"x": x, "stride": x.stride(0), "layer": layer}  # what each kernel takes

    if singles:
        drafts = 0 if batch.depths is None else MAX_DRAFTS
        fewest_real = ceil_div(singles, 1 + drafts)  # the blocks of drafts are idle
        slices = _slices(layer.dim, heads * fewest_real, ops.gpu.multiprocessors)
        # A query, a key and a slice's values, in fp32, for the token and its accepted and new drafts.
        size = 4 * (2 * layer.dim + layer.dim // slices) * (1 + 2 * drafts)
        ops.launch(
            "delta_decode.cu",
            "delta_decode",
            defines,
            (slices, heads, singles),
            THREADS,
            shared_bytes=size,
            out=out,
            **inputs,
            window=window,
            state=state,
            batch=batch,
            pending=pending,
            most_drafts=MAX_DRAFTS,
            unnormed=ops.buffer("delta unnormed", singles, heads, layer.dim, dtype=torch.float32),
            counters=ops.counters(singles * layer.key_heads),
            upcoming=upcoming_matrix(ops, len(x)),
        )

    if sequences := batch.sequence_count - singles:
        file = "delta_prefill.cu"
        mixed = ops.buffer("delta mixed", len(x), layer.conv.shape[1])
        recipes = ops.buffer("delta recipes", len(x), heads, RECIPE_BYTES, dtype=torch.uint8)
        chunks: dict[str, Any] = {"mixed": mixed, "recipes": recipes, "window": window, "batch": batch}
        grid = ceil_div(batch.longest, CHUNK), layer.key_heads, sequences
        ops.launch(file, "delta_prepare", defines, grid, THREADS, **inputs, **chunks)
        grid = layer.dim // SCAN_ROWS, heads, sequences
        ops.launch(file, "delta_scan", defines, grid, THREADS, out=out, state=state, **inputs, **chunks)
        grid = len(x) - singles, ceil_div(32 * heads, THREADS), 1
        ops.launch(file, "delta_finish", defines, grid, THREADS, out=out, first_token=singles, **inputs)


def _slices(dim: int, states: int, multiprocessors: int) -> int:
    """How many decode blocks share a head's state. Each repeats the convolution, so fewer is less work."""
    rows = dim
    while rows > 16 and states * dim // rows < 8 * multiprocessors:  # a block takes 16 rows at once
        rows //= 2
    while rows > 4 and states * dim // rows < multiprocessors:  # a warp takes 4, and the others then idle
        rows //= 2
    return dim // rows
