"""Weights into the tiles of `csrc/tile.h`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.ops.interface import Ops
from candelabra.ops.structs import Layout
from candelabra.ops.weight import Weight

TILE = 16
KINDS = [torch.bfloat16, torch.float16, torch.float32, "fp8", "int4", "int8", "fp4"]  # `Kind` in csrc/simd.h
SIGN_BITS = 0x80808080

CallKernel = Callable[..., None]  # `CpuOps.call`


class PackedMatrix:
    """The kernels' `Matrix`: a table of `count` structs of the kind `Part`."""

    def __init__(self, ops: Ops, call: CallKernel, part: Layout, weights: Sequence[Weight]) -> None:
        self._tensors: list[Tensor] = []  # keeps alive what the table points to
        table = b"".join(part.pack(_part(ops, call, weight), self._tensors) for weight in weights)
        self.parts, self.count = (
            ops.upload(torch.frombuffer(bytearray(table), dtype=torch.int64)),
            len(weights),
        )


def _part(ops: Ops, call: CallKernel, weight: Weight) -> dict[str, object]:
    def tiles(x: Tensor | None, flip: int = 0) -> Tensor | None:
        return None if x is None else _tiles(ops, call, x, flip)

    def column(x: Tensor | None) -> Tensor | None:
        return None if x is None else x[..., None]

    codes = _bytes(weight.codes) if weight.kind == "fp8" else _narrowest(weight.codes)
    return {
        "kind": KINDS.index(codes.dtype if weight.kind == "plain" else weight.kind),
        "rows": weight.rows,
        "columns": weight.columns,
        "group": weight.group,
        "codes": tiles(codes, SIGN_BITS if weight.kind == "int8" else 0),
        "scales": tiles(weight.scales),
        "zeros": tiles(weight.zeros),
        "bias": tiles(column(weight.bias)),
        "gain": tiles(column(weight.gain)),
        "perm": None if weight.perm is None else ops.upload(weight.perm),
    }


def _bytes(words: Tensor) -> Tensor:
    return (words if words.stride(-1) == 1 else words.contiguous()).view(torch.uint8)


def _narrowest(codes: Tensor) -> Tensor:
    """Quantizers on a CPU save what they leave alone as fp32. If it was bf16 before, half of it is zeros."""
    if codes.dtype != torch.float32 or codes.stride(-1) != 1:
        return codes
    halves = codes.view(torch.int16)
    return codes if halves[..., ::2].count_nonzero() else halves[..., 1::2].view(torch.bfloat16)


def _tiles(ops: Ops, call: CallKernel, x: Tensor, flip: int) -> Tensor:
    """x [..., N, K], with any strides, to [stack, tiles, K, TILE]."""
    x = x if x.dim() == 3 else x[None]
    stack, rows, columns = x.shape
    out = ops.empty([stack, ceil_div(rows, TILE), columns, TILE], x.dtype)
    call(
        "pack",
        out=out,
        x=x[:1, :1, :1],  # its first element: the kernel walks the strides from there
        bytes=x.itemsize,
        flip=flip,
        stack=stack,
        rows=rows,
        columns=columns,
        stack_stride=x.stride(0),
        row_stride=x.stride(1),
        column_stride=x.stride(2),
    )
    return out
