"""`moe`. Experts are chosen and their tokens grouped on the device: the host knows only the largest grid."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError
from candelabra.ops.cuda import matmul
from candelabra.ops.cuda.matmul import DECODE_TOKENS, DecodeGrid, Routes, capacity, defines
from candelabra.ops.cuda.packing import CHUNK, TILE, Packed
from candelabra.ops.cuda.paths import Path
from candelabra.ops.cuda.signature import Argument
from candelabra.ops.interface import AddNorm
from candelabra.ops.operands import Mlp, Moe

if TYPE_CHECKING:
    from candelabra.ops.cuda.backend import CudaOps

MAX_TOP_K = 32  # a lane for each
MAX_EXPERTS = 512
DOWN_WARPS = 16  # on a multiprocessor: in one block, or in two that split K
MAX_FOLDED_WIDTH = 4096  # of a norm that the router's blocks make


class Routing(NamedTuple):
    """What a kernel declares as ROUTING_PARAMETERS."""

    logits: Tensor  # [T, stride] fp32
    stride: int
    experts: int
    top_k: int
    renormalize: bool
    shared: bool
    chosen: Tensor  # [T, top_k]
    weights: Tensor  # [T, top_k + 1] fp32


def add_norm_moe(ops: CudaOps, out: Tensor, x: Tensor, norm: AddNorm, block: Moe) -> None:
    """Where it can, the norm gets no launch of its own. The bits are the same either way."""
    is_small = len(x) <= ops.tuning.folded_tokens and x.shape[1] <= MAX_FOLDED_WIDTH
    if (
        is_small
        and _suits_decode(ops, x, block)
        and (not block.shared or _rides_with_router(x, block.shared))
    ):
        moe(ops, out, x, block, norm)
    else:
        ops.add_norm(x, *norm)
        moe(ops, out, x, block)


def moe(ops: CudaOps, out: Tensor, x: Tensor, moe: Moe, norm: AddNorm | None = None) -> None:
    if moe.top_k > MAX_TOP_K:
        raise CandelabraError(f"the GPU kernels give a token up to {MAX_TOP_K} experts, not {moe.top_k}")
    if moe.count > MAX_EXPERTS:
        raise CandelabraError(f"the GPU kernels choose among up to {MAX_EXPERTS} experts, not {moe.count}")
    tokens, stride = len(x), TILE * sum(part.tiles for part in moe.router)
    logits = ops.buffer("moe.logits", tokens, stride, dtype=torch.float32)
    chosen = ops.buffer("moe.chosen", tokens, moe.top_k, dtype=torch.int32)
    weights = ops.buffer("moe.weights", tokens, moe.top_k + 1, dtype=torch.float32)
    routing = Routing(
        logits, stride, moe.count, moe.top_k, moe.renormalize, bool(moe.shared), chosen, weights
    )

    if _suits_decode(ops, x, moe):
        _decode(ops, out, x, moe, routing, norm)
    else:
        _batch(ops, out, x, moe, routing)


def _suits_decode(ops: CudaOps, x: Tensor, moe: Moe) -> bool:
    if Path.FUSED_EXPERTS in ops.avoided:
        return False
    fused = [moe.router, moe.experts.down, *([moe.shared.down] if moe.shared else [])]
    simple = all(len(matrix) == 1 and matrix[0].bias is None for matrix in fused)
    return len(x) <= DECODE_TOKENS and simple and matmul.reads_directly(x, moe.router[0])


def _rides_with_router(x: Tensor, shared: Mlp) -> bool:
    return matmul.can_fuse_gate(shared) and matmul.reads_directly(x, shared.gate_up[0])


def _decode(ops: CudaOps, out: Tensor, x: Tensor, moe: Moe, routing: Routing, norm: AddNorm | None) -> None:
    """Three launches: the router with the shared gate and up; the routed gate and up; all that goes down."""
    tokens, pairs = len(x), routing.chosen.numel()
    # What only small batches need is sized for the largest of them, so that it never has to grow.
    most = DECODE_TOKENS * moe.top_k * (2 + DECODE_TOKENS)
    groups = ops.buffer("moe.decode_groups", most, dtype=torch.int32)[: pairs * (2 + capacity(tokens))]
    routes = Routes(routing.chosen, groups.view(pairs, -1))
    shared_hidden = _decode_route(ops, x, moe, routing, routes, norm)

    hidden = matmul.hidden_buffer(ops, pairs, moe.experts, routes)
    matmul.gate_up(ops, hidden, x, moe.experts, routes)

    [down] = moe.experts.down
    hidden = matmul.arrange(ops, hidden, down, routes)
    splits = 1
    while down.tiles * splits < matmul.wanted_blocks(ops) and 2 * splits <= down.chunks:
        splits *= 2
    warps = DOWN_WARPS // min(splits, 2)
    slices = _slices(down, splits, warps // moe.top_k)
    shared, shared_slices = down, 0  # a stand-in that gets no warps
    if moe.shared:
        [shared] = moe.shared.down
        shared_slices = _slices(shared, splits, warps // 2)
        if not matmul.reads_directly(shared_hidden, shared):
            into = ops.buffer("moe.shared_arranged", DECODE_TOKENS, shared.chunks * CHUNK)[:tokens]
            shared_hidden = matmul.arrange(ops, shared_hidden, shared, into=into)
    terms = moe.top_k * slices + shared_slices
    variant = defines(ops, TOKENS=capacity(tokens))
    arguments = (
        *(out, down.rows, *matmul.meeting_place(ops), *_norm_arguments(norm)),
        *(tokens, moe.top_k, routes.groups, routing.weights),
        *(*down.arguments, hidden, slices),
        *(*shared.arguments, shared_hidden, shared_slices),
    )
    grid, size = (down.tiles, splits), 4 * tokens * (terms + terms % 2) * TILE
    ops.launch("decode_down.cu", "decode_down", variant, grid, 32 * warps, *arguments, shared=size)


def _decode_route(
    ops: CudaOps, x: Tensor, moe: Moe, routing: Routing, routes: Routes, norm: AddNorm | None
) -> Tensor:
    """Fill `routing` and `routes`, and return the shared expert's hidden activations."""
    [router] = moe.router
    gate_up, hidden, grid = router, x, DecodeGrid(strips=0, splits=1, tiles=1)  # stand-ins that get no blocks
    if moe.shared:
        hidden = matmul.hidden_buffer(ops, len(x), moe.shared)
        if _rides_with_router(x, moe.shared):
            [gate_up] = moe.shared.gate_up
            grid = matmul.decode_grid(ops, gate_up, gated=True, beside=router.tiles)
        else:
            matmul.gate_up(ops, hidden, x, moe.shared)
    own = matmul.decode_grid(ops, router, gated=False, beside=grid.blocks)
    counters = ops.counters(grid.strips + 1 + own.strips)[grid.strips :]  # the first are the shared expert's
    partials = ops.buffer("moe.partials", own.blocks, DECODE_TOKENS, own.tiles * TILE, dtype=torch.float32)
    arguments = (
        *(*routing, routes.groups, *_norm_arguments(norm), x, len(x)),
        *(counters, partials, *router.arguments, *own),
        *matmul.output_arguments(ops, hidden, gate_up, gated=True),
        *(*gate_up.arguments, grid.splits, grid.tiles),
    )
    variant, blocks = defines(ops, TOKENS=capacity(len(x))), own.blocks + grid.blocks
    threads, size = 32 * matmul.DECODE_WARPS, x.nbytes + 64 * len(x) if norm else 0  # padded rows
    ops.launch("decode_route.cu", "decode_route", variant, blocks, threads, *arguments, shared=size)
    return hidden


def _norm_arguments(norm: AddNorm | None) -> tuple[Argument, ...]:
    """What a kernel declares as NORM_PARAMETERS."""
    return (None, None, 0.0, None, 0.0) if norm is None else norm


def _slices(part: Packed, splits: int, warps: int) -> int:
    """How many of a block's `warps` should share a tile: a power of two, few enough to fill their rings."""
    return 1 << max(1, min(warps, part.chunks // splits // part.depth)).bit_length() - 1


def _batch(ops: CudaOps, out: Tensor, x: Tensor, moe: Moe, routing: Routing) -> None:
    """Any batch and any form of weights, a step at a time."""
    (tokens, columns), pairs, size = out.shape, routing.chosen.numel(), capacity(len(x))
    variant = defines(ops)
    matmul.linear(ops, routing.logits, x, moe.router)
    ops.launch("batch_route.cu", "choose_experts", variant, ceil_div(tokens, 4), 128, *routing, tokens)

    most = min(pairs, pairs // matmul.BATCH_TOKENS + moe.count)  # each expert may leave a group partly empty
    groups = ops.buffer("moe.groups", most, 2 + size, dtype=torch.int32)
    if not matmul.avoids_own_kernel(ops, tokens):  # cuBLAS takes the experts one by one
        ops.launch(
            "batch_route.cu", "group_pairs", variant, 1, 1024, groups, most, size, routing.chosen, pairs
        )

    stride = columns + -columns % 8
    results, shared = ops.buffer("moe.results", pairs, stride), None
    matmul.mlp(ops, results, x, moe.experts, Routes(routing.chosen, groups))
    if moe.shared:
        shared = ops.buffer("moe.shared_results", tokens, stride)
        matmul.mlp(ops, shared, x, moe.shared)
    grid, arguments = matmul.elementwise_grid(tokens, columns), (results, shared, stride, routing.weights)
    ops.launch("batch_route.cu", "add_experts", variant, grid, 128, out, columns, *arguments, moe.top_k)
