"""Weights into the tiles of `csrc/tile.h`."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from candelabra.arithmetic import ceil_div, round_up
from candelabra.ops.interface import Ops
from candelabra.ops.structs import Layout
from candelabra.ops.weight import BY_GROUP, E2M1, Weight

TILE, LINE = 16, 64  # rows, and bytes
# `Kind` in csrc/tile.h
KINDS = [torch.bfloat16, torch.float16, torch.float32, "fp8", "int4", "int5", "int6", "int8", "fp4", "levels"]
# What follows the codes in a tile: the wider elements first, so that each stays aligned.
TENSORS = "high_bits", "bias", "gain", "scales", "minimums", "zeros", "subscales", "subminimums"
FP4_CODES = [int(12 + sign * 2 * size) for sign in (1, -1) for size in E2M1]  # as csrc/steps.h has them
SIGN_BITS = 0x80808080  # flipping them takes 128 from each int8 field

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
    weight = _in_steps(weight)
    tensors = _by_rows(weight)
    stack, rows, _ = tensors["codes"].shape
    ends = list(accumulate(TILE * x.shape[-1] * x.itemsize for x in tensors.values()))
    offsets = dict(zip(tensors, [0, *ends], strict=False))
    # Tiles begin at cache lines, unless they are so small that padding would add much to their size.
    tile_bytes = round_up(ends[-1], LINE) if ends[-1] > 64 * LINE else ends[-1]
    data = ops.empty([stack, ceil_div(rows, TILE), tile_bytes], torch.uint8)
    for name, x in tensors.items():
        flip = SIGN_BITS if (name, weight.kind) == ("codes", "int8") else 0
        _copy_into_tiles(call, data, offsets[name], x, flip, weight.bits - 4 if name == "high_bits" else 0)

    levels = FP4_CODES if weight.kind == "fp4" else weight.levels
    kind = tensors["codes"].dtype if weight.kind == "plain" else "levels" if weight.levels else weight.kind
    return {
        "kind": KINDS.index(kind),
        "rows": rows,
        "columns": weight.columns,
        "group": weight.group,
        "block": weight.block,
        "data": data,
        "tile_bytes": tile_bytes,
        **{name: offsets.get(name, 0) for name in TENSORS},
        "levels": ops.upload(torch.tensor(levels, dtype=torch.int8)) if levels else None,
        "perm": None if weight.perm is None else ops.upload(weight.perm),
    }


def _in_steps(weight: Weight) -> Weight:
    """The kernels read a subscale for each `Part::step` of columns, so a larger group repeats its own."""
    step = 16 if weight.group % 32 or weight.kind == "int6" else 32
    if weight.subscales is None or weight.group == step:
        return weight
    small = {name: x for name, x in weight.tensors().items() if name in BY_GROUP}
    return weight.replace(
        **{name: x.repeat_interleave(weight.group // step, -1) for name, x in small.items()}
    )


def _by_rows(weight: Weight) -> dict[str, Tensor]:  # each [stack, N, X], in a tile's order
    tensors = weight.tensors()
    tensors["codes"] = _bytes(weight.codes) if weight.kind == "fp8" else _narrowest(weight.codes)
    if (high_bits := weight.high_bits) is not None:
        spare = -high_bits.shape[-1] % 4
        tensors["high_bits"] = (
            (F.pad(high_bits, (0, spare)) if spare else high_bits).contiguous().view(torch.int32)
        )
    for name in tensors.keys() & {"bias", "gain"}:
        tensors[name] = tensors[name][..., None]
    ordered = {name: tensors[name] for name in ("codes", *TENSORS) if name in tensors}
    return {name: x if x.dim() == 3 else x[None] for name, x in ordered.items()}


def _bytes(words: Tensor) -> Tensor:
    return (words if words.stride(-1) == 1 else words.contiguous()).view(torch.uint8)


def _narrowest(codes: Tensor) -> Tensor:
    """Quantizers on a CPU save what they leave alone as fp32. If it was bf16 before, half of it is zeros."""
    if codes.dtype != torch.float32 or codes.stride(-1) != 1:
        return codes
    halves = codes.view(torch.int16)
    return codes if halves[..., ::2].count_nonzero() else halves[..., 1::2].view(torch.bfloat16)


def _copy_into_tiles(
    call: CallKernel, data: Tensor, offset: int, x: Tensor, flip: int, high_bits: int
) -> None:
    """x [stack, N, X], with any strides, becomes [X, TILE] at `offset` in each tile of `data`."""
    stack, rows, columns = x.shape
    call(
        "pack",
        out=data,
        tile_bytes=data.shape[-1],
        offset=offset,
        x=x[:1, :1, :1],  # its first element: the kernel walks the strides from there
        bytes=x.itemsize,
        flip=flip,
        high_bits=high_bits,
        stack=stack,
        rows=rows,
        columns=columns,
        stack_stride=x.stride(0),
        row_stride=x.stride(1),
        column_stride=x.stride(2),
    )
