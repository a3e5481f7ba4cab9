"""Paged attention: one launch for the sequences with one new token (two with drafts), two for the others."""

from math import e, log2
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError
from candelabra.limits import NULL, PAGE
from candelabra.ops.cuda.signature import Argument
from candelabra.ops.operands import Attention, Batch

if TYPE_CHECKING:
    from candelabra.ops.cuda.backend import CudaOps

FP8 = torch.float8_e4m3fn
HEAD_SIZES = 64, 128, 256
TILE_HEADS = 8  # the query heads of one decode block
WAVES = 8  # a decode grid stops growing at this many blocks a multiprocessor, as idle ones cost time too


def attention(
    ops: "CudaOps", out: Tensor, qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch
) -> None:
    if layer.dim not in HEAD_SIZES:
        raise CandelabraError(f"the GPU kernels take attention heads of size {HEAD_SIZES}, not {layer.dim}")
    if (rotated := 2 * len(layer.frequencies)) % 16:
        raise CandelabraError(f"the GPU kernels rotate a multiple of 16 dims of each head, not {rotated}")
    if cache.dtype not in (ops.dtype, FP8):
        raise CandelabraError(f"the GPU kernels keep the KV cache as {ops.dtype} or {FP8}, not {cache.dtype}")
    types = {"BF16": ops.dtype == torch.bfloat16, "FP8_CACHE": cache.dtype == FP8}
    defines = types | {"DIM": layer.dim, "PAGE": PAGE, "NULL_PAGE": NULL}
    pages = batch.positions, batch.rows, batch.page_table, batch.page_table.stride(0)
    inputs = qkv, qkv.stride(0), cache, *pages, layer.heads, layer.kv_heads
    rotation = layer.q_norm, layer.k_norm, layer.eps, layer.frequencies, rotated // 2, layer.magnitude
    shifts = batch.shifts, 0 if batch.shifts is None else batch.shifts.stride(0)
    transform = *rotation, *shifts, 1 / layer.k_scale, 1 / layer.v_scale
    softmax = layer.scale * layer.k_scale * log2(e), layer.v_scale, layer.window, layer.first, layer.gated
    group, singles = layer.heads // layer.kv_heads, batch.singles

    if singles:
        tiles = layer.kv_heads * ceil_div(group, TILE_HEADS)
        # Enough splits for one sequence to fill the card, whatever the batch: they decide how sums round.
        splits = ceil_div(ops.gpu.multiprocessors, tiles)
        blocks = min(splits, ceil_div(WAVES * ops.gpu.multiprocessors, tiles * singles))
        shape = singles, tiles, splits, TILE_HEADS
        means = ops.buffer("attention means", *shape, layer.dim)
        log_weights = ops.buffer("attention log weights", *shape, dtype=torch.float32)
        scratch = means, log_weights, splits, ops.tuning.split_pages, ops.counters(singles * tiles)
        arguments: tuple[Argument, ...] = out, *inputs, *transform, *softmax, *scratch
        for only_stores in (False,) if batch.depths is None else (True, False):
            grid = 1 if only_stores else blocks, tiles, singles
            ops.launch("attention_decode.cu", "attention_decode", defines, grid, 128, *arguments, only_stores)

    if sequences := len(batch.starts) - 1 - singles:
        file, keys = "attention_prefill.cu", 32 if layer.dim > 128 else 64
        row_bytes = layer.dim * qkv.element_size()
        rows = 128 if (128 + 2 * keys) * row_bytes <= ops.gpu.shared_limit else 64
        defines |= {"WARPS": rows // 16, "KEYS": keys}
        ops.launch(file, "attention_store", defines, len(qkv) - singles, 256, singles, *inputs, *transform)
        grid = ceil_div(batch.longest * group, rows), layer.kv_heads, sequences
        arguments = out, batch.starts[singles:], *inputs, *softmax
        shared = (rows + 2 * keys) * row_bytes
        ops.launch(file, "attention_prefill", defines, grid, 2 * rows, *arguments, shared=shared)
