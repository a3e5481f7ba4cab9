"""Weights in the layout that the matrix kernels read. kernels/weights.cuh describes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import gcd

import torch
from torch import Tensor

from candelabra.ops.cuda.driver import Device
from candelabra.ops.cuda.signature import Argument
from candelabra.ops.weight import Weight, pack_fields, unpack_fields

TILE = 16  # rows
CHUNK = 64  # columns
SLAB = 1 << 24  # bytes reordered at a time, which bounds the memory that packing borrows

# A row of a tile is (r, g) and a column of a chunk is (h, t, s, p, e). Lane (g, t) of a warp holds the field
# in element e of register (p, r) of mma (h, s). All axes have 2 entries, but g has 8 and t has 4.
FIELD_ORDER = {4: "gthsepr", 8: "hgtsper"}


@dataclass(frozen=True)
class Packed:
    """A matrix, or a stack of them, padded with zeros to whole tiles and chunks."""

    bits: int  # 16 is plain
    rows: int  # before padding
    group: int
    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    perm: Tensor | None  # as in Weight, but for the padded columns
    bias: Tensor | None

    @cached_property
    def tiles(self) -> int:
        return self.codes.shape[-2] // TILE

    @cached_property
    def chunks(self) -> int:
        return self.codes.shape[-1] * self.codes.element_size() * 8 // self.bits // CHUNK

    @property
    def span(self) -> int:
        """The columns that are summed before a scale applies."""
        return gcd(self.group, 32 if self.bits == 8 else CHUNK)

    @cached_property
    def form(self) -> str:
        """The type that unpacks it, in kernels/weights.cuh."""
        zeros = "" if self.zeros is None else "Zeros"
        return "Plain" if self.scales is None else f"Int{self.bits}{zeros}<{self.span}>"

    @property
    def depth(self) -> int:
        """The most chunks that a warp of a decode kernel has in flight."""
        return 4 if self.bits == 4 and self.span == CHUNK else 2

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        """What a kernel declares as MATRIX_PARAMETERS."""
        groups, reciprocal = -(-self.chunks * CHUNK // self.group), -(-(1 << 32) // self.group)
        return self.codes, self.scales, self.zeros, self.tiles, self.chunks, groups, reciprocal


def pack(device: Device, dtype: torch.dtype, parts: Sequence[Weight]) -> list[Packed]:
    def traits(w: Weight) -> object:
        # Permutations count as equal only if they are one tensor: a dry run cannot compare their contents.
        return w.kind, w.columns, w.group, w.tensors().keys(), id(w.perm)

    return [_pack_run(device, dtype, list(run)) for _, run in groupby(parts, traits)]


def _pack_run(device: Device, dtype: torch.dtype, run: list[Weight]) -> Packed:
    first, rows = run[0], sum(part.rows for part in run)
    stack, columns = first.codes.shape[:-2], _round_up(first.columns, CHUNK)

    def join(name: str, width: int, dtype: torch.dtype) -> Tensor:
        joined, row = device.empty([*stack, _round_up(rows, TILE), width], dtype).zero_(), 0
        for part in run:
            tensor = part.tensors()[name]
            joined[..., row : row + part.rows, : tensor.shape[-1]].copy_(tensor)
            row += part.rows
        return joined

    perm = bias = scales = zeros = None
    if first.perm is not None:
        perm = device.empty([*stack, columns], torch.int32).fill_(-1)
        perm[..., : first.columns].copy_(first.perm)
    if first.bias is not None:
        bias = device.empty([_round_up(rows, TILE)], torch.float32).zero_()
        bias[:rows].copy_(torch.cat([part.tensors()["bias"] for part in run]))
    if first.kind == "plain":
        return Packed(16, rows, columns, join("codes", columns, dtype), scales, zeros, perm, bias)

    bits, groups = first.bits, -(-columns // first.group)
    codes = _reorder(join("codes", columns * bits // 32, torch.int32), lambda t: _by_lane(t, bits))
    scales = _reorder(join("scales", groups, torch.float16), _by_group)
    if first.zeros is not None:
        zeros = _reorder(join("zeros", groups, torch.uint8), _by_group)
    return Packed(bits, rows, first.group, codes, scales, zeros, perm, bias)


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


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
