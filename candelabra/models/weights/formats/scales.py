"""What formats share: scales, brought into fp16 with an fp32 gain for each row, and the groups they cover."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError
from candelabra.models.weights.formats.matrix_tensors import MatrixTensors
from candelabra.models.weights.tensors import FLOATS

E8M0_BIAS = 127  # an E8M0 scale is one byte, and means 2 ** (byte - 127)
FP16_ROUNDING = 2**-11  # the largest relative error


def normalized(scales: Tensor) -> tuple[Tensor, Tensor]:  # [N, G] -> [N, G] fp16, [N] fp32
    """The gain is the power of two that brings a row's largest scale just under 1, where fp16 has room."""
    scales = scales.float()
    if scales.shape[-1] == 1:  # a row's only scale can be its gain, and stays exact
        return torch.ones_like(scales, dtype=torch.float16), scales[..., 0]
    gain = scales.abs().amax(-1).frexp().exponent.float().exp2()
    return (scales / gain[..., None]).half(), gain


def narrowed(scales: Tensor) -> tuple[Tensor, Tensor | None]:  # [N, G] -> [N, G] fp16, [N] fp32
    """As `normalized`, but with no gain if fp16 holds the scales as well without one."""
    half = scales.half()
    if scales.dtype == torch.float16:
        return half, None
    rounding = FP16_ROUNDING if scales.shape[-1] > 1 else 0  # `normalized` would lose this much too
    survive = torch.allclose(half.float(), scales.float(), rtol=rounding, atol=0)
    return (half, None) if survive else normalized(scales)


def grid_shape(tensors: MatrixTensors, suffix: str) -> tuple[int, int]:
    """Blocks of rows and blocks of columns, for a value for each tensor, row, group or block."""
    shape = tensors.shape(suffix) or (1,)
    return shape[0], prod(shape[1:])


def read_grid(tensors: MatrixTensors, suffix: str, dtypes: Sequence[torch.dtype] = FLOATS) -> Tensor:
    """Such a tensor, in its `grid_shape`."""
    values = tensors.read(suffix, *tensors.shape(suffix), dtypes=dtypes)
    return values.reshape(*tensors.stack, *grid_shape(tensors, suffix))


def group_size(name: str, length: int, count: int, declared: object = 0) -> int:
    """The size of `count` groups that cover `length`. Only a declared size may leave the last one short."""
    if isinstance(declared, int) and declared > 0 and ceil_div(length, declared) == count:
        return min(declared, length)
    if not count or length % count:
        raise CandelabraError(f"{name} has {count} scales for {length} weights, which fits no group size")
    return length // count


def likely_group_size(length: int, count: int, declared: int = 0) -> int:
    """As `group_size`, for a plan: where no size fits, one that makes as many groups will do."""
    if declared > 0 and ceil_div(length, declared) == count:
        return declared
    return ceil_div(length, max(count, 1))


def read_act_order(tensors: MatrixTensors, suffix: str, columns: int, group: int) -> Tensor | None:
    """The group of each input: [K] int32. None if groups are runs of inputs, as without that tensor."""
    if not tensors.has(suffix):
        return None
    groups = tensors.read(suffix, columns, dtypes=[torch.int32, torch.int64]).int()
    in_order = torch.arange(columns, dtype=torch.int32) // group
    if torch.equal(groups, in_order.expand_as(groups)):
        return None
    if groups.min() < 0 or groups.max() > in_order[-1]:
        raise CandelabraError(f"{tensors.name}.{suffix} names groups outside 0..{int(in_order[-1])}")
    return groups
