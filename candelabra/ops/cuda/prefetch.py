"""Which weights a kernel asks for on behalf of a later one: see kernels/overlap.cuh."""

from typing import NamedTuple

from torch import Tensor

from candelabra.ops.cuda.context import CudaContext
from candelabra.ops.cuda.forms import TILE
from candelabra.ops.cuda.packing import Packed


class UpcomingStruct(NamedTuple):
    """`Upcoming` in kernels/overlap.cuh."""

    codes: Tensor
    scales: Tensor | None
    code_bytes: int
    scale_bytes: int


def upcoming_matrix(ops: CudaContext, tokens: int) -> UpcomingStruct | None:
    """The start of the matrix that the model has announced. A larger step keeps memory busy by itself."""
    if not ops.upcoming or not ops.tuning.upcoming_bytes or tokens > 4:
        return None
    part = ops.upcoming[0]
    return _first_tiles(part, min(part.tiles, ops.tuning.upcoming_bytes // part.tile_bytes))


def upcoming_experts(ops: CudaContext, stack: Packed, pairs: int) -> UpcomingStruct | None:
    """One whole expert of the stack, if there is room for that of every pair of a token and a choice."""
    fits = pairs * stack.tiles * stack.tile_bytes <= ops.tuning.upcoming_bytes
    return _first_tiles(stack, stack.tiles) if fits else None


def _first_tiles(part: Packed, tiles: int) -> UpcomingStruct:
    scales = part.bytes if part.scales is None else part.scales
    scale_bytes = 0 if scales is None else TILE * scales.shape[-1] * scales.element_size()
    return UpcomingStruct(part.codes, scales, tiles * part.tile_bytes, tiles * scale_bytes)
