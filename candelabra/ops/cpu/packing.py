"""Weights into the tiles of `csrc/tile.h`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.ops.cpu.program import Words
from candelabra.ops.weight import Weight

if TYPE_CHECKING:
    from candelabra.ops.cpu.backend import CpuOps

TILE = 16
KINDS = [torch.bfloat16, torch.float16, torch.float32, "fp8", "int4", "int8", "fp4"]
SIGN_BITS = 0x80808080


class PackedMatrix(Words):
    """The kernels' `Matrix`: the address and the length of a table of `Part`s."""

    def __init__(self, ops: "CpuOps", weights: Sequence[Weight]) -> None:
        self._parts = Words(*(_part(ops, weight) for weight in weights))
        super().__init__(ops.upload(torch.frombuffer(self._parts.data, dtype=torch.int64)), len(weights))


def _part(ops: "CpuOps", weight: Weight) -> tuple[object, ...]:
    stored = _bytes(weight.codes) if weight.kind == "fp8" else _narrowest(weight.codes)
    codes = _tiles(ops, stored, SIGN_BITS if weight.kind == "int8" else 0)
    scales, zeros = (None if t is None else _tiles(ops, t) for t in (weight.scales, weight.zeros))
    bias, gain = (None if t is None else _tiles(ops, t[..., None]) for t in (weight.bias, weight.gain))
    perm = None if weight.perm is None else ops.upload(weight.perm)
    kind = KINDS.index(codes.dtype if weight.kind == "plain" else weight.kind)
    return kind, weight.rows, weight.columns, weight.group, codes, scales, zeros, perm, bias, gain


def _bytes(words: Tensor) -> Tensor:
    return (words if words.stride(-1) == 1 else words.contiguous()).view(torch.uint8)


def _narrowest(codes: Tensor) -> Tensor:
    """Quantizers on a CPU save what they leave alone as fp32. If it was bf16 before, half of it is zeros."""
    if codes.dtype != torch.float32 or codes.stride(-1) != 1:
        return codes
    halves = codes.view(torch.int16)
    return codes if halves[..., ::2].count_nonzero() else halves[..., 1::2].view(torch.bfloat16)


def _tiles(ops: "CpuOps", x: Tensor, flip: int = 0) -> Tensor:  # [..., N, K] -> [stack, tiles, K, TILE]
    x = x if x.dim() == 3 else x[None]
    stack, rows, columns = x.shape
    out = ops.empty([stack, ceil_div(rows, TILE), columns, TILE], x.dtype)
    ops.call("pack", out, x.data_ptr(), x.element_size(), flip, x.shape, x.stride())
    return out
