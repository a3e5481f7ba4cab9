"""The integers of compressed-tensors: `weight_packed` in int32 words, or `weight` in signed bytes."""

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError
from candelabra.models.weights.formats.groups import act_order
from candelabra.models.weights.formats.module import Module
from candelabra.models.weights.formats.scales import grid, group_size, narrowed
from candelabra.models.weights.stored import Stored
from candelabra.ops.weight import Weight, unpack_fields

SIGN_BITS = 0x80808080 - (1 << 32)


def read(module: Module, codes: str) -> Stored:
    dtype, columns = module.dtype(codes), module.columns
    bits = 8 * dtype.itemsize * module.shape(codes)[-1] // columns
    if bits not in (4, 8):
        raise CandelabraError(f"{module.name} has {bits}-bit weights; only 4 and 8 bits are supported")
    words = module.words(codes, bits, dtype)
    steps = grid(module, "weight_scale")
    if group_size(module.name, module.rows, steps.shape[-2]) not in (1, module.rows):
        raise CandelabraError(f"{module.name} has integer weights in blocks, which is not supported")
    scales, gain = narrowed(steps.expand(*module.stack, module.rows, -1))
    zeros = _zero_points(module, bits, scales) if module.has("weight_zero_point") else None
    group = group_size(module.name, columns, scales.shape[-1])

    def fetch(view: Tensor) -> Tensor:  # packed fields have the middle code added already
        return module.fetch(view) ^ SIGN_BITS if dtype == torch.int8 else module.fetch(view)

    weight = Weight("int4" if bits == 4 else "int8", words, scales, zeros, gain=gain)
    return Stored(weight, group, act_order(module, "weight_g_idx", group), fetch)


def _zero_points(module: Module, bits: int, scales: Tensor) -> Tensor:
    name = "weight_zero_point"
    if module.dtype(name) == torch.int8:
        signed = grid(module, name, [torch.int8])
        return (signed.int() + (1 << bits - 1)).to(torch.uint8).expand_as(scales)
    words = module.tensor(name, ceil_div(module.rows * bits, 32), scales.shape[-1], dtypes=[torch.int32])
    return unpack_fields(words.mT, bits)[..., : module.rows].mT
