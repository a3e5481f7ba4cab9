"""Scales, from whatever a checkpoint holds into fp16 for each group and an fp32 gain for each row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError
from candelabra.models.weights.formats.module import FLOATS, Module


def normalized(scales: Tensor) -> tuple[Tensor, Tensor]:  # [N, G] -> [N, G] fp16, [N] fp32
    """The gain is the power of two that brings a row's largest scale just under 1, where fp16 has room."""
    scales = scales.float()
    if scales.shape[-1] == 1:  # or else the row's only scale itself
        return torch.ones_like(scales, dtype=torch.float16), scales[..., 0]
    gain = scales.abs().amax(-1).frexp().exponent.float().exp2()
    return (scales / gain[..., None]).half(), gain


def narrowed(scales: Tensor) -> tuple[Tensor, Tensor | None]:
    """As `normalized`, but with no gain if fp16 holds the scales as they are."""
    half = scales.half()
    if scales.dtype == torch.float16 or scales.is_meta:
        return half, None
    rounding = 2**-11 if scales.shape[-1] > 1 else 0  # what `normalized` would cost too
    survive = torch.allclose(half.float(), scales.float(), rtol=rounding, atol=0)
    return (half, None) if survive else normalized(scales)


def group_size(name: str, length: int, count: int, declared: object = 0) -> int:
    """The size of `count` groups that cover `length`. Only a declared size may leave the last one short."""
    if isinstance(declared, int) and declared > 0 and ceil_div(length, declared) == count:
        return min(declared, length)
    if length % count:
        raise CandelabraError(f"{name} has {count} scales for {length} weights, which fits no group size")
    return length // count


def grid(module: Module, suffix: str, dtypes: Sequence[torch.dtype] = FLOATS) -> Tensor:
    """[blocks of rows, blocks of columns], from a value for each tensor, row, group or block."""
    shape = module.shape(suffix)
    return module.tensor(suffix, *shape, dtypes=dtypes).reshape(*module.stack, shape[0] if shape else 1, -1)
