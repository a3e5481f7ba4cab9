"""`linear` and `mlp`: which kernel multiplies, and on what grid.

A few tokens go to the decode kernel and more to the batch kernel. A long prefill through a dense matrix goes
to cuBLAS. Grids depend only on shapes, so every launch can be recorded.
"""

from collections.abc import Iterator
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.ops.cuda.compiler import Variant
from candelabra.ops.cuda.context import CudaContext
from candelabra.ops.cuda.launcher import Kernel
from candelabra.ops.cuda.packing import CHUNK, TILE, Packed
from candelabra.ops.cuda.paths import Path
from candelabra.ops.operands import Activation, Mlp

DECODE_TOKENS = 16  # the most that the decode kernels take
CUBLAS_TOKENS = 128  # the most that stay with our kernels when cuBLAS could take them
UNPACK_TOKENS = 1024  # the same for packed weights, which cuBLAS must get as a 16-bit copy
UNPACKED = 1 << 25  # weights in that copy at a time
WIDENED_ROWS = 1024  # of a matrix that cuBLAS gets in fp32 at a time
DECODE_WARPS = 8
BATCH_TOKENS, BATCH_TILES = 64, 8  # what a block of the batch kernel multiplies
BATCH_SUMS = BATCH_TOKENS * BATCH_TILES * TILE
CUBLAS = Kernel(Variant("cuBLAS"), "torch.mm")


class Routes(NamedTuple):
    """Which expert takes each pair of a token and a choice. A product over them has a row for each pair."""

    chosen: Tensor  # [T, top_k]
    groups: Tensor  # [G, 2 + capacity(T)]: see Group in kernels/product.cuh


class OutputStruct(NamedTuple):
    """`Output` in kernels/product.cuh, which explains the fields."""

    data: Tensor
    stride: int
    columns: int
    fp32: bool
    gated: bool
    activation: Activation
    bias: Tensor | None
    partials: Tensor
    counters: Tensor


class DecodeGrid(NamedTuple):
    """How the blocks of a decode kernel divide one product."""

    strips: int
    splits: int  # blocks that share a strip's K
    tiles: int  # in a strip

    @property
    def blocks(self) -> int:
        return self.strips * self.splits


def linear(
    ops: CudaContext, out: Tensor, x: Tensor, matrix: list[Packed], routes: Routes | None = None
) -> None:
    first = 0
    for part in matrix:
        columns, inputs = out[:, first : first + part.rows], arrange(ops, x, part, routes)
        if not _takes_cublas(ops, out, x, part, routes):
            _multiply(ops, columns, inputs, part, routes)
        elif routes:
            _cublas_by_expert(ops, columns, inputs, part, routes)
        else:
            _cublas(ops, columns, inputs, part)
        first += part.rows


def mlp(ops: CudaContext, out: Tensor, x: Tensor, mlp: Mlp, routes: Routes | None = None) -> None:
    hidden = hidden_buffer(ops, len(out), mlp, routes)
    gate_up(ops, hidden, x, mlp, routes)
    linear(ops, out, hidden, mlp.down, routes)


def hidden_buffer(ops: CudaContext, rows: int, mlp: Mlp, routes: Routes | None = None) -> Tensor:
    return ops.buffer("matmul.experts_hidden" if routes else "matmul.hidden", rows, mlp.width)


def gate_up(ops: CudaContext, hidden: Tensor, x: Tensor, mlp: Mlp, routes: Routes | None = None) -> None:
    """hidden = activation(gate x) * up x."""
    part = mlp.gate_up[0]
    if can_fuse_gate(mlp) and not _takes_cublas(ops, hidden, x, part, routes):
        _multiply(ops, hidden, arrange(ops, x, part, routes), part, routes, mlp.activation)
        return
    both = ops.buffer("matmul.gate_up", len(hidden), 2 * mlp.width)
    linear(ops, both, x, mlp.gate_up, routes)
    grid = elementwise_grid(*hidden.shape)
    ops.launch(
        "matmul_extras.cu",
        "gate_times_up",
        ops.defines(),
        grid,
        128,
        out=hidden,
        gate_up=both,
        width=mlp.width,
        activation=mlp.activation,
    )


def can_fuse_gate(mlp: Mlp) -> bool:
    return len(mlp.gate_up) == 1 and mlp.width % TILE == 0


def reads_directly(x: Tensor, part: Packed) -> bool:
    return part.perm is None and x.shape[1] == part.chunks * CHUNK


def arrange(
    ops: CudaContext, x: Tensor, part: Packed, routes: Routes | None = None, into: Tensor | None = None
) -> Tensor:
    """x with the columns that `part` stores. Only act order and a ragged K cost a launch."""
    if reads_directly(x, part):
        return x
    chosen = routes.chosen if routes else None
    rows, width = len(x) if chosen is None else chosen.numel(), part.chunks * CHUNK
    out = ops.buffer("matmul.arranged", rows, width) if into is None else into
    ops.launch(
        "matmul_extras.cu",
        "arrange_columns",
        ops.defines(),
        elementwise_grid(rows, width),
        128,
        out=out,
        width=width,
        x=x,
        columns=x.shape[1],
        share=rows // len(x),
        perm=part.perm,
        chosen=chosen,
    )
    return out


def capacity(tokens: int) -> int:
    """The most tokens that a block multiplies, in a step of this many."""
    return 8 if tokens <= 8 else DECODE_TOKENS if tokens <= DECODE_TOKENS else BATCH_TOKENS


def avoids_own_kernel(ops: CudaContext, tokens: int) -> bool:
    return (Path.DECODE_MATMUL if tokens <= DECODE_TOKENS else Path.BATCH_MATMUL) in ops.avoided


def wanted_blocks(ops: CudaContext) -> int:
    return ceil(ops.tuning.fill * ops.gpu.multiprocessors)


def decode_grid(ops: CudaContext, part: Packed, gated: bool, experts: int = 1, beside: int = 0) -> DecodeGrid:
    """The grid for one token that visits `experts` matrices, in a launch with `beside` other blocks.

    Larger batches use it too, which keeps the order of every sum.
    """
    wanted = wanted_blocks(ops)
    tiles = 2 if gated else 1  # a gate's tile and its up tile must be in one strip
    # Narrow strips balance best. Widen them only while a warp has too few chunks to keep its loads in flight.
    while tiles < DECODE_WARPS and part.chunks * tiles < DECODE_WARPS * part.depth:
        if experts * part.tiles < 2 * tiles * wanted:
            break
        tiles *= 2
    strips = ceil_div(part.tiles, tiles)
    # Split K until the card is full, or a warp would be left without a chunk.
    splits = 1
    while beside + experts * strips * splits < wanted and 2 * splits * DECODE_WARPS <= part.chunks * tiles:
        splits *= 2
    return DecodeGrid(strips, splits, tiles)


def output_struct(
    ops: CudaContext, out: Tensor, part: Packed, gate: Activation | None = None
) -> OutputStruct:
    """With a `gate`, the part is an MLP's gate and up, and `out` gets their product."""
    # Only a small grid splits K, so the size of the card bounds the partial sums.
    blocks = 2 * max(ops.gpu.multiprocessors, wanted_blocks(ops))
    return OutputStruct(
        data=out,
        stride=out.stride(0),
        columns=out.shape[1],
        fp32=out.dtype == torch.float32,
        gated=gate is not None,
        activation=Activation.SILU if gate is None else gate,
        bias=part.bias,
        partials=ops.buffer("matmul.partials", blocks * BATCH_SUMS, dtype=torch.float32),
        counters=ops.counters(blocks * DECODE_TOKENS),
    )


def elementwise_grid(rows: int, width: int) -> tuple[int, int]:
    """For blocks of 128 threads that make 8 outputs each."""
    return rows, ceil_div(width, 1024)


def _multiply(
    ops: CudaContext,
    out: Tensor,
    x: Tensor,
    part: Packed,
    routes: Routes | None,
    gate: Activation | None = None,
) -> None:
    tokens, experts = routes.chosen.shape if routes else (len(x), 1)
    groups = len(routes.groups) if routes else ceil_div(tokens, capacity(tokens))
    arguments: dict[str, Any] = {
        "out": output_struct(ops, out, part, gate),
        "matrix": part.struct,
        "x": x,
        "tokens": tokens,
        "groups": routes.groups if routes else None,
        "share": len(out) // len(x),  # the outputs that share one input
    }
    if tokens <= DECODE_TOKENS:
        strips, splits, tiles = decode_grid(ops, part, gate is not None, experts)
        variant, grid = ops.defines(FORM=part.form, TOKENS=capacity(tokens)), (strips, splits, groups)
        ops.launch(
            "decode_matmul.cu", "decode_matmul", variant, grid, 32 * DECODE_WARPS, tiles=tiles, **arguments
        )
        return
    strips = ceil_div(part.tiles, BATCH_TILES)
    # Split K up to two blocks a multiprocessor, while each has enough chunks to repay its partial sums.
    splits = max(1, min(2 * ops.gpu.multiprocessors // (strips * groups), part.chunks // 4, 8))
    # Leave shared memory for a second block. Before sm_80 copies are not asynchronous, so depth buys nothing.
    fitting = (ops.gpu.shared_limit // 2 - 1024) // _stage_bytes(part)
    stages = max(2, min(fitting, 4)) if ops.gpu.arch >= 80 else 2
    variant, grid = ops.defines(FORM=part.form, STAGES=stages), (strips, splits, groups)
    shared = max(stages * _stage_bytes(part), 4 * BATCH_SUMS)
    ops.launch("batch_matmul.cu", "batch_matmul", variant, grid, 128, shared_bytes=shared, **arguments)


def _stage_bytes(part: Packed) -> int:
    """The size of `Stage` in kernels/batch_matmul.cu. A row's scale and zero point take 3 bytes."""
    codes, scaling = TILE * CHUNK * part.bits // 8, 3 * TILE * (CHUNK // part.span)
    return 2 * BATCH_TOKENS * CHUNK + BATCH_TILES * (codes + scaling)


def _takes_cublas(ops: CudaContext, out: Tensor, x: Tensor, part: Packed, routes: Routes | None) -> bool:
    tokens = len(routes.chosen if routes else x)
    if avoids_own_kernel(ops, tokens):
        return True
    # A recording may not allocate, and cuBLAS wants a workspace for each stream that it meets.
    if routes or out.dtype != ops.dtype or ops.is_recording or Path.CUBLAS in ops.avoided:
        return False
    # Our kernels do not use Volta's tensor cores, so there the copy pays at once.
    return tokens > (CUBLAS_TOKENS if part.kind == "plain" or ops.gpu.arch < 75 else UNPACK_TOKENS)


def _cublas(ops: CudaContext, out: Tensor, x: Tensor, part: Packed, expert: int = 0) -> None:
    for first, weights in _plain_slabs(ops, part, expert):
        ops.launch.note(CUBLAS)
        if ops.launch.is_dry:
            continue
        rows = weights[: part.rows - first]
        columns = out[:, first : first + len(rows)]
        if out.dtype == x.dtype:
            torch.mm(x, rows.T, out=columns)
            continue
        for some_columns, some_rows in zip(
            columns.split(WIDENED_ROWS, 1), rows.split(WIDENED_ROWS), strict=True
        ):
            torch.mm(x.float(), some_rows.float().T, out=some_columns)
    if part.bias is not None and not ops.launch.is_dry:
        out += part.bias[: part.rows]


def _cublas_by_expert(ops: CudaContext, out: Tensor, x: Tensor, part: Packed, routes: Routes) -> None:
    """Only in place of a kernel that is wrong: this waits for the device, and allocates."""
    chosen, pairs_per_row = routes.chosen.flatten().cpu(), len(out) // len(x)
    for expert in chosen.unique().tolist():
        pairs = (chosen == expert).nonzero().flatten().to(x.device)
        results = out.new_empty(len(pairs), out.shape[1])
        _cublas(ops, results, x[pairs // pairs_per_row], part, expert)
        out[pairs] = results


def _plain_slabs(ops: CudaContext, part: Packed, expert: int) -> Iterator[tuple[int, Tensor]]:
    """Runs of rows in the activation type, each with its first row. The next may overwrite the last."""
    if part.kind == "plain":
        yield 0, part.codes if part.codes.dim() == 2 else part.codes[expert]
        return
    columns, variant = part.chunks * CHUNK, ops.defines(FORM=part.form)
    slabs = ceil_div(part.tiles * TILE * columns, UNPACKED)
    size = ceil_div(part.tiles, slabs)  # all alike: a thin last one would leave most of the card idle
    for first in range(0, part.tiles, size):
        grid = min(size, part.tiles - first), ceil_div(part.chunks, 4)
        slab = ops.buffer("matmul.unpacked", grid[0] * TILE, columns)
        ops.launch(
            "unpack_weights.cu",
            "unpack_weights",
            variant,
            grid,
            128,
            out=slab,
            matrix=part.struct,
            first_tile=expert * part.tiles + first,
        )
        yield first * TILE, slab
