"""Weights in the layout that the matrix kernels read. kernels/weights.cuh describes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div, round_up
from candelabra.ops.cuda.driver import Device
from candelabra.ops.fp16_range import check_range
from candelabra.ops.weight import BITS, Kind, Weight, pack_fields, unpack_fields

TILE = 16  # rows
CHUNK = 64  # columns
SLAB = 1 << 24  # bytes reordered at a time, which bounds the memory that packing borrows

# The runs of columns that one scale may cover in kernels/forms.cuh. A matrix gets the longest that divides
# its groups.
SPANS = {"plain": (CHUNK,), "int4": (16, 32, 64), "int8": (16, 64), "fp8": (16, 64), "fp4": (16,)}

# A row of a tile is (r, g) and a column of a chunk is (h, t, s, p, e). Lane (g, t) of a warp holds the field
# in element e of register (p, r) of mma (h, s). All axes have 2 entries, but g has 8 and t has 4.
FIELD_ORDER = {4: "gthsepr", 8: "hgtsper"}


class MatrixStruct(NamedTuple):
    """`Matrix` in kernels/weights.cuh, which explains the fields."""

    codes: Tensor
    scales: Tensor | None
    bytes: Tensor | None
    gain: Tensor | None
    tiles: int
    chunks: int
    groups: int
    reciprocal: int


@dataclass(frozen=True)
class Packed:
    """A matrix, or a stack of them, padded with zeros to whole tiles and chunks."""

    kind: Kind
    rows: int  # before padding
    group: int
    codes: Tensor
    perm: Tensor | None = None  # as in Weight, but for the padded columns
    bias: Tensor | None = None
    gain: Tensor | None = None
    scales: Tensor | None = None  # those that are fp16
    bytes: Tensor | None = None  # fp4's scales, or zero points

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, Tensor))

    @property
    def bits(self) -> int:
        return BITS.get(self.kind, 16)

    @cached_property
    def tiles(self) -> int:
        return self.codes.shape[-2] // TILE

    @cached_property
    def chunks(self) -> int:
        return self.codes.shape[-1] * self.codes.element_size() * 8 // self.bits // CHUNK

    @cached_property
    def span(self) -> int:
        return max(span for span in SPANS[self.kind] if self.group % span == 0)

    @cached_property
    def form(self) -> str:
        """The type in kernels/forms.cuh that unpacks it."""
        name = self.kind.capitalize()
        if self.kind in ("plain", "fp4"):
            return name
        return f"{'' if self.bytes is None else 'Asymmetric'}{name}<{self.span}>"

    @property
    def depth(self) -> int:
        """The most chunks that a warp of a decode kernel has in flight."""
        return 4 if (self.kind, self.span) in (("int4", 64), ("fp4", 16)) else 2

    @property
    def tile_bytes(self) -> int:  # of codes
        return TILE * self.chunks * CHUNK * self.bits // 8

    @cached_property
    def struct(self) -> MatrixStruct:
        return MatrixStruct(
            codes=self.codes,
            scales=self.scales,
            bytes=self.bytes,
            gain=self.gain,
            tiles=self.tiles,
            chunks=self.chunks,
            groups=ceil_div(self.chunks * CHUNK, self.group),
            reciprocal=ceil_div(1 << 32, self.group),
        )


def pack(device: Device, dtype: torch.dtype, parts: Sequence[Weight]) -> list[Packed]:
    def traits(w: Weight) -> object:
        # Permutations count as equal only if they are one tensor: a dry run cannot compare their contents.
        return w.kind, w.columns, w.group, w.tensors().keys(), id(w.perm)

    for part in parts:
        if part.kind == "plain":
            check_range(part.codes, dtype, part.name or "a matrix")
    return [_pack_run(device, dtype, list(run)) for _, run in groupby(parts, traits)]


def _pack_run(device: Device, dtype: torch.dtype, run: list[Weight]) -> Packed:
    """Join parts of one form, one under the other."""
    first, rows = run[0], sum(part.rows for part in run)
    stack, columns = first.codes.shape[:-2], round_up(first.columns, CHUNK)
    present = first.tensors()

    def join(name: str, dtype: torch.dtype, *width: int) -> Tensor:
        """One copy for each part, straight to its place."""
        joined, row = device.empty([*stack, round_up(rows, TILE), *width], dtype).zero_(), 0
        for part in run:
            tensor = part.tensors()[name]
            if not tensor.is_contiguous():  # the device transposes far faster than the host would
                tensor = tensor.to(joined.device)
            place = joined.narrow(len(stack), row, part.rows)[..., : tensor.shape[-1]]
            place.copy_(tensor.view(dtype) if dtype == torch.uint8 else tensor)
            row += part.rows
        return joined

    tensors: dict[str, Tensor] = {
        name: join(name, torch.float32) for name in ("bias", "gain") if name in present
    }
    if first.perm is not None:
        tensors["perm"] = device.empty([*stack, columns], torch.int32).fill_(-1)
        tensors["perm"][..., : first.columns].copy_(first.perm)
    if first.kind == "plain":
        return Packed("plain", rows, columns, join("codes", dtype, columns), **tensors)

    bits, group = first.bits, columns if first.group == first.columns else first.group
    groups = ceil_div(columns, group)
    codes = _reorder(join("codes", torch.int32, columns * bits // 32), lambda t: _by_lane(t, bits))
    if first.kind != "fp4":
        tensors["scales"] = _reorder(join("scales", torch.float16, groups), _by_group)
    if (name := "scales" if first.kind == "fp4" else "zeros") in present:
        tensors["bytes"] = _reorder(join(name, torch.uint8, groups), _by_group)
    return Packed(first.kind, rows, group, codes, **tensors)


def _reorder(matrix: Tensor, order: Callable[[Tensor], Tensor]) -> Tensor:
    """Rearrange each tile in place. `order` takes [tiles, TILE, width]."""
    if not matrix.is_meta:
        tiles = matrix.view(-1, TILE, matrix.shape[-1])
        for slab in tiles.split(max(1, SLAB // tiles[0].nbytes)):
            slab.copy_(order(slab).view_as(slab))
    return matrix


def _by_lane(words: Tensor, bits: int) -> Tensor:
    fields = unpack_fields(words, bits).view(len(words), 2, 8, -1, 2, 4, 2, 2, 2)
    ordered = torch.einsum(f"nrgchtspe->nc{FIELD_ORDER[bits]}", fields)
    return pack_fields(ordered.reshape(len(words), -1), bits)


def _by_group(values: Tensor) -> Tensor:  # -> [tiles, groups, g, r]
    return values.view(len(values), 2, 8, -1).permute(0, 3, 2, 1).contiguous()
