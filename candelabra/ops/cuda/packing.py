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

# The types that unpack weights, as kernels/forms.cuh lists them, by kind and span: the columns that one scale
# must cover. A matrix gets the longest span that divides its groups.
FORMS = {
    ("plain", CHUNK): "Plain",
    **{("int4", span): f"Int4<{span}>" for span in (16, 32, 64)},
    **{("int8", span): f"Int8<{span}>" for span in (16, 64)},
    **{("fp8", span): f"Fp8<{span}>" for span in (16, 64)},
    ("fp4", 16): "Fp4",
}

# A row of a tile is (r, g) and a column of a chunk is (h, t, s, p, e). Lane (g, t) of a warp holds the field
# in element e of register (p, r) of mma (h, s). All axes have 2 entries, but g has 8 and t has 4.
FIELD_ORDER = {4: "gthsepr", 8: "hgtsper"}


class MatrixStruct(NamedTuple):
    """`Matrix` in kernels/weights.cuh, which explains the fields."""

    form: int
    codes: Tensor
    scales: Tensor | None
    bytes: Tensor | None
    bytes_mask: int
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
    bytes: Tensor | None = None  # fp4's scales, or zero points: [TILE] if they are all in the middle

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
        return max(span for kind, span in FORMS if kind == self.kind and self.group % span == 0)

    @property
    def form(self) -> str:
        return FORMS[self.kind, self.span]

    @property
    def depth(self) -> int:
        """The most chunks that a warp of a decode kernel has in flight."""
        return 4 if self.form in ("Int4<64>", "Fp4") else 2

    @cached_property
    def struct(self) -> MatrixStruct:
        has_bytes_by_group = self.bytes is not None and self.bytes.dim() > 1
        return MatrixStruct(
            form=list(FORMS.values()).index(self.form),
            codes=self.codes,
            scales=self.scales,
            bytes=self.bytes,
            bytes_mask=0xFFFFFFFF if has_bytes_by_group else 0,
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
    elif first.kind != "fp8":
        tensors["bytes"] = device.empty([TILE], torch.uint8).fill_(1 << (bits - 1))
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
