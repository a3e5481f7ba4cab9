"""Products on Hopper's fp8 tensor cores, through torch, for fp8 weights with a scale for each 128 columns.

Activations are rounded to fp8 too, with a scale for each 128 of a token, as such checkpoints were made for.
"""

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.ops.cuda import cublas
from candelabra.ops.cuda.compiler import Variant
from candelabra.ops.cuda.context import CudaContext
from candelabra.ops.cuda.forms import TILE
from candelabra.ops.cuda.launcher import Kernel
from candelabra.ops.cuda.packing import Packed

FP8 = torch.float8_e4m3fn
BLOCK = 128  # columns that share a scale
TOKEN_UNIT = 4  # cuBLAS takes multiples of this
SCALED_MM = Kernel(Variant("cuBLAS"), "torch._scaled_mm")


def suits(ops: CudaContext, out: Tensor, part: Packed) -> bool:
    """torch has this recipe of scales for sm_90 alone, and wants every row aligned to 16 bytes."""
    is_blockwise = part.form.kind == "fp8" and part.form.group == BLOCK and part.chunks % 2 == 0
    is_aligned = part.rows % TILE == 0 and out.stride(0) % 8 == 0 and out.storage_offset() % 8 == 0
    is_large = len(out) > ops.tuning.fp8_tokens and out.dtype == ops.dtype
    return ops.gpu.arch == 90 and is_large and is_blockwise and is_aligned


def multiply(ops: CudaContext, out: Tensor, x: Tensor, part: Packed) -> None:
    """The tokens are a multiple of TOKEN_UNIT."""
    tokens, width = x.shape
    rounded = ops.buffer("fp8.x", tokens, width, dtype=FP8)
    x_scales = ops.buffer("fp8.x_scales", width // BLOCK, tokens, dtype=torch.float32)
    grid = tokens, ceil_div(width, 1024)
    ops.launch(
        "fp8_operands.cu",
        "fp8_tokens",
        ops.defines(),
        grid,
        128,
        out=rounded,
        scales=x_scales,
        x=x,
        width=width,
    )
    for tiles, weights in cublas.slabs(ops, part, FP8):
        scales = ops.buffer("fp8.scales", width // BLOCK, len(weights), dtype=torch.float32)
        ops.launch(
            "fp8_operands.cu",
            "fp8_weights",
            ops.defines(),
            (len(tiles), ceil_div(part.chunks, 4)),
            128,
            out=weights,
            scales=scales,
            matrix=part.struct,
            first_tile=tiles.start,
        )
        ops.launch.note(SCALED_MM)
        if not ops.launch.is_dry:
            # torch tells the recipe from the scales' shapes and strides. Both lie block after block.
            columns = out[:, tiles.start * TILE : tiles.stop * TILE]
            torch._scaled_mm(rounded, weights.T, x_scales.T, scales, out_dtype=out.dtype, out=columns)
    if part.bias is not None and not ops.launch.is_dry:
        out += part.bias[: part.rows]
