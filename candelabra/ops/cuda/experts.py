"""`moe`. Experts are chosen and their tokens grouped on the device: the host knows only the largest grid."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from candelabra.errors import CandelabraError
from candelabra.ops.cuda import matmul
from candelabra.ops.cuda.matmul import DECODE_TOKENS, DecodeGrid, Routes, capacity, defines
from candelabra.ops.cuda.packing import CHUNK, TILE, Packed
from candelabra.ops.cuda.signature import Argument
from candelabra.ops.operands import Moe

if TYPE_CHECKING:
    from candelabra.ops.cuda.backend import CudaOps

MAX_TOP_K = 32  # a lane for each
DOWN_WARPS = 16


def moe(ops: CudaOps, out: Tensor, x: Tensor, moe: Moe) -> None:
    if moe.top_k > MAX_TOP_K:
        raise CandelabraError(f"the CUDA kernels give a token up to {MAX_TOP_K} experts, not {moe.top_k}")
    tokens = len(x)
    logits = ops.buffer(
        "moe.logits", tokens, sum(part.tiles for part in moe.router) * TILE, dtype=torch.float32
    )
    chosen = ops.buffer("moe.chosen", tokens, moe.top_k, dtype=torch.int32)
    weights = ops.buffer("moe.weights", tokens, moe.top_k + 1, dtype=torch.float32)
    fused = [moe.router, moe.experts.down, *([moe.shared.down] if moe.shared else [])]
    if tokens <= DECODE_TOKENS and all(map(_is_simple, fused)) and matmul.reads_directly(x, moe.router[0]):
        _decode(ops, out, x, moe, logits, chosen, weights)
    else:
        _batch(ops, out, x, moe, logits, chosen, weights)


def _is_simple(matrix: list[Packed]) -> bool:
    return len(matrix) == 1 and matrix[0].bias is None


def _decode(
    ops: CudaOps, out: Tensor, x: Tensor, moe: Moe, logits: Tensor, chosen: Tensor, weights: Tensor
) -> None:
    """Three launches: router and shared gate and up; routed gate and up; all down projections."""
    tokens, pairs, shared = len(x), chosen.numel(), moe.shared
    # What only small batches need is sized for the largest of them, so that it never has to grow.
    table = ops.buffer(
        "moe.decode_groups", DECODE_TOKENS * moe.top_k * (2 + DECODE_TOKENS), dtype=torch.int32
    )
    routes = Routes(chosen, table[: pairs * (2 + capacity(tokens))].view(pairs, -1))

    # Without a shared expert that can ride along, the router stands in for it and gets no blocks.
    [router] = moe.router
    rider, shared_hidden, grid = router, x, DecodeGrid(strips=0, splits=1, tiles=1)
    if shared:
        shared_hidden = matmul.hidden_buffer(ops, tokens, shared)
        if matmul.can_fuse_gate(shared) and matmul.reads_directly(x, shared.gate_up[0]):
            [rider] = shared.gate_up
            grid = matmul.decode_grid(ops, rider, gated=True)
        else:
            matmul.gate_up(ops, shared_hidden, x, shared)
    variant = defines(ops, SHARED=rider.form, TOKENS=capacity(tokens), PER_LANE=_per_lane(moe))
    arguments = (
        *_routing_arguments(moe, logits, chosen, weights),
        *(routes.groups, ops.workspace.counters[-1:], *router.arguments, x, tokens),
        *(
            *matmul.output_arguments(ops, shared_hidden, rider, True),
            *rider.arguments,
            grid.tiles,
            grid.splits,
        ),
    )
    blocks = router.tiles + grid.strips * grid.splits
    ops.launch("decode_route.cu", "decode_route", variant, blocks, 32 * matmul.DECODE_WARPS, *arguments)

    hidden = matmul.hidden_buffer(ops, pairs, moe.experts, routes)
    matmul.gate_up(ops, hidden, x, moe.experts, routes)
    _decode_down(ops, out, moe, routes, weights, hidden, shared_hidden)


def _decode_down(
    ops: CudaOps,
    out: Tensor,
    moe: Moe,
    routes: Routes,
    weights: Tensor,
    hidden: Tensor,
    shared_hidden: Tensor,
) -> None:
    tokens, [down] = len(out), moe.experts.down
    hidden = matmul.arrange(ops, hidden, down, routes)
    shared, shared_slices = down, 0
    if moe.shared:
        [shared] = moe.shared.down
        shared_slices = _slices(shared, DOWN_WARPS // 2)
        if not matmul.reads_directly(shared_hidden, shared):
            into = ops.buffer("moe.shared_arranged", DECODE_TOKENS, shared.chunks * CHUNK)[:tokens]
            shared_hidden = matmul.arrange(ops, shared_hidden, shared, into=into)
    slices = _slices(down, DOWN_WARPS // moe.top_k)
    terms = moe.top_k * slices + shared_slices
    variant = defines(ops, FORM=down.form, SHARED=shared.form, TOKENS=capacity(tokens))
    arguments = (
        *(out, down.rows, tokens, moe.top_k, routes.groups, weights),
        *(*down.arguments, hidden, slices),
        *(*shared.arguments, shared_hidden, shared_slices),
    )
    size = 4 * tokens * (terms + terms % 2) * TILE
    ops.launch("decode_down.cu", "decode_down", variant, down.tiles, 32 * DOWN_WARPS, *arguments, shared=size)


def _slices(part: Packed, warps: int) -> int:
    """How many of `warps` should share a tile: a power of two, and few enough to fill each one's ring."""
    return 1 << max(1, min(warps, part.chunks // part.depth)).bit_length() - 1


def _batch(
    ops: CudaOps, out: Tensor, x: Tensor, moe: Moe, logits: Tensor, chosen: Tensor, weights: Tensor
) -> None:
    """Any batch and any form of weights, a step at a time."""
    (tokens, columns), pairs, size = out.shape, chosen.numel(), capacity(len(x))
    variant = defines(ops, PER_LANE=_per_lane(moe))
    matmul.linear(ops, logits, x, moe.router)
    routing = _routing_arguments(moe, logits, chosen, weights)
    ops.launch("batch_route.cu", "choose_experts", variant, -(-tokens // 4), 128, *routing, tokens)

    most = min(pairs, pairs // matmul.BATCH_TOKENS + moe.count)  # each expert may leave a group partly empty
    groups = ops.buffer("moe.groups", most, 2 + size, dtype=torch.int32)
    ops.launch("batch_route.cu", "group_pairs", variant, 1, 1024, groups, most, size, chosen, pairs)

    stride = columns + -columns % 8
    results, shared = ops.buffer("moe.results", pairs, stride), None
    matmul.mlp(ops, results, x, moe.experts, Routes(chosen, groups))
    if moe.shared:
        shared = ops.buffer("moe.shared_results", tokens, stride)
        matmul.mlp(ops, shared, x, moe.shared)
    arguments = out, columns, results, shared, stride, weights, moe.top_k
    ops.launch(
        "batch_route.cu", "add_experts", variant, matmul.elementwise_grid(tokens, columns), 128, *arguments
    )


def _per_lane(moe: Moe) -> int:
    return -(-moe.count // 32)


def _routing_arguments(moe: Moe, logits: Tensor, chosen: Tensor, weights: Tensor) -> tuple[Argument, ...]:
    """What a kernel declares as ROUTING_PARAMETERS."""
    return logits, logits.shape[1], moe.count, moe.top_k, moe.renormalize, bool(moe.shared), chosen, weights
