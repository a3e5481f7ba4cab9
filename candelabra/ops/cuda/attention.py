"""Paged attention: one launch for the sequences with one new token (two with drafts), two for the others."""

from math import e, log2
from typing import Any, NamedTuple

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError
from candelabra.limits import NULL, PAGE
from candelabra.ops.cuda.context import CudaContext
from candelabra.ops.operands import Attention, Batch

FP8 = torch.float8_e4m3fn
HEAD_SIZES = 64, 128, 256
TILE_HEADS = 8  # the query heads of one decode block
WAVES = 8  # a decode grid stops growing at this many blocks a multiprocessor, as idle ones cost time too


class Factors(NamedTuple):
    """As in kernels/attention.cuh."""

    score: float
    k_inverse: float
    v_inverse: float


def attention(
    ops: CudaContext, out: Tensor, qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch
) -> None:
    if layer.dim not in HEAD_SIZES:
        raise CandelabraError(f"the GPU kernels take attention heads of size {HEAD_SIZES}, not {layer.dim}")
    if (rotated := 2 * layer.frequency_count) % 16:
        raise CandelabraError(f"the GPU kernels rotate a multiple of 16 dims of each head, not {rotated}")
    if cache.dtype not in (ops.dtype, FP8):
        raise CandelabraError(f"the GPU kernels keep the KV cache as {ops.dtype} or {FP8}, not {cache.dtype}")
    defines = ops.defines(FP8_CACHE=cache.dtype == FP8, DIM=layer.dim, PAGE=PAGE, NULL_PAGE=NULL)
    factors = Factors(layer.scale * layer.k_scale * log2(e), 1 / layer.k_scale, 1 / layer.v_scale)
    # What each of the three kernels takes.
    inputs: dict[str, Any] = {"qkv": qkv, "stride": qkv.stride(0), "cache": cache}
    inputs |= {"layer": layer, "factors": factors, "batch": batch}
    group, singles = layer.heads // layer.kv_heads, batch.singles

    if singles:
        tiles = layer.kv_heads * ceil_div(group, TILE_HEADS)
        # Enough splits for one sequence to fill the card, whatever the batch: they decide how sums round.
        splits = ceil_div(ops.gpu.multiprocessors, tiles)
        blocks = min(splits, ceil_div(WAVES * ops.gpu.multiprocessors, tiles * singles))
        shape = singles, tiles, splits, TILE_HEADS
        for only_stores in (False,) if batch.depths is None else (True, False):
            ops.launch(
                "attention_decode.cu",
                "attention_decode",
                defines,
                (1 if only_stores else blocks, tiles, singles),
                128,
                out=out,
                **inputs,
                means=ops.buffer("attention means", *shape, layer.dim),
                log_weights=ops.buffer("attention log weights", *shape, dtype=torch.float32),
                max_splits=splits,
                split_pages=ops.tuning.split_pages,
                counters=ops.counters(singles * tiles),
                only_stores=only_stores,
            )

    if sequences := batch.sequence_count - singles:
        file, keys = "attention_prefill.cu", 32 if layer.dim > 128 else 64
        row_bytes = layer.dim * qkv.element_size()
        rows = 128 if (128 + 2 * keys) * row_bytes <= ops.gpu.shared_limit else 64
        defines |= {"WARPS": rows // 16, "KEYS": keys}
        ops.launch(file, "attention_store", defines, len(qkv) - singles, 256, **inputs)
        grid = ceil_div(batch.longest * group, rows), layer.kv_heads, sequences
        size = (rows + 2 * keys) * row_bytes
        ops.launch(file, "attention_prefill", defines, grid, 2 * rows, shared_bytes=size, out=out, **inputs)
