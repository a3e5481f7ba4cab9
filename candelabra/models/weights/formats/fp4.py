"""E2M1 weights, two to a byte: NVFP4 with an E4M3 scale for 16 inputs, MXFP4 with a power of two for 32."""

import torch
from torch import Tensor

from candelabra.errors import CandelabraError
from candelabra.models.weights.formats.module import Module
from candelabra.models.weights.formats.scales import group_size
from candelabra.models.weights.stored import Stored
from candelabra.ops.weight import Weight

E4M3 = torch.float8_e4m3fn
TOP = 8  # the largest power of two in E4M3
NAN = 0x7F  # the bytes above it are negative


def read(module: Module, codes: str) -> Stored:
    words = module.words(codes, 4, torch.uint8)
    scales = module.tensor("weight_scale", module.rows, None, dtypes=[E4M3, torch.uint8])
    if scales.dtype == torch.uint8:
        scales, gain = _from_exponents(scales)
    else:
        if not scales.is_meta and scales.view(torch.uint8).max() >= NAN:
            raise CandelabraError(f"{module.name}.weight_scale holds a scale that is negative or NaN")
        gain = _global_scale(module, codes).expand(*module.stack, module.rows)
    group = group_size(module.name, module.columns, scales.shape[-1])
    return Stored(Weight("fp4", words, scales, gain=gain), group, fetch=module.fetch)


def _global_scale(module: Module, codes: str) -> Tensor:
    """ModelOpt stores a multiplier, and compressed-tensors its reciprocal."""
    return module.scalar("weight_scale_2") if codes == "weight" else 1 / module.scalar("weight_global_scale")


def _from_exponents(exponents: Tensor) -> tuple[Tensor, Tensor]:  # [N, G] uint8 -> [N, G] E4M3, [N] fp32
    """Exact, but that a group 2 ** 18 times smaller than its row's largest becomes zero."""
    largest = exponents.amax(-1, keepdim=True)
    scales = (TOP - (largest - exponents).half()).exp2().to(E4M3)
    return scales, (largest[..., 0].float() - 127 - TOP).exp2()
