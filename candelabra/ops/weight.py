"""The one in-memory form of a weight matrix, whatever format it had on disk."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["plain", "int4", "int8", "fp4", "fp8"]
BITS = {"int4": 4, "int8": 8, "fp4": 4, "fp8": 8}
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # an fp4 field's low three bits; the fourth is the sign
GROUP_UNIT = 16  # kernels take any group size that is a multiple of this


@dataclass(frozen=True)
class Weight:
    """A matrix W of N outputs by K stored columns: y = W x + bias.

    Unless it is plain, W[n, k] = value * scales[n, k // group] * gain[n]. The value is field k of row n: less
    zeros[n, k // group] for the integer kinds, read as E2M1 for fp4, and as E4M3 (never NaN) for fp8.
    A stack of experts has one more leading axis on every tensor.
    """

    kind: Kind
    codes: Tensor  # plain: [N, K] bf16, fp16 or fp32; else [N, K * bits / 32] int32, lowest field first
    scales: Tensor | None = None  # [N, K / group] fp16, of either sign; for fp4, float8_e4m3fn, not negative
    zeros: Tensor | None = None  # [N, K / group] uint8, for integer kinds; None means 2 ** (bits - 1)
    perm: Tensor | None = None  # [K] int32: column k multiplies x[perm[k]], or nothing where that is -1
    bias: Tensor | None = None  # [N] fp32; never on experts
    gain: Tensor | None = None  # [N] fp32: a global scale, kept by row so that parts can be joined
    name: str = ""  # in the checkpoint, for messages

    @property
    def bits(self) -> int:
        return BITS.get(self.kind) or 8 * self.codes.element_size()

    @property
    def rows(self) -> int:
        return self.codes.shape[-2]

    @property
    def columns(self) -> int:
        return self.codes.shape[-1] * 8 * self.codes.element_size() // self.bits

    @property
    def group(self) -> int:
        return self.columns if self.scales is None else self.columns // self.scales.shape[-1]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Weight":
        return self.replace(**{name: change(tensor) for name, tensor in self.tensors().items()})

    def replace(self, **tensors: Tensor | None) -> "Weight":
        return replace(self, **tensors)  # type: ignore[arg-type]

    def explicit_zeros(self) -> Tensor:
        assert self.scales is not None
        if self.zeros is not None:
            return self.zeros
        return torch.full_like(self.scales, 1 << (self.bits - 1), dtype=torch.uint8)

    def with_group(self, group: int) -> "Weight":
        """The same matrix with smaller groups. `group` divides the present size."""
        if self.scales is None or group == self.group:
            return self
        times = self.group // group
        zeros = None if self.zeros is None else self.zeros.repeat_interleave(times, -1)
        return self.replace(scales=self.scales.repeat_interleave(times, -1), zeros=zeros)

    def dequantize(self) -> Tensor:  # [N, K] fp32, in stored column order
        if self.scales is None:
            return self.codes.float()
        fields = unpack_fields(self.codes, self.bits).unflatten(-1, (-1, self.group))
        if self.kind == "fp8":
            values = fields.view(torch.float8_e4m3fn).float()
        elif self.kind == "fp4":
            values = torch.tensor([*E2M1, *(-size for size in E2M1)], device=fields.device)[fields.int()]
        else:
            values = fields.float() - self.explicit_zeros()[..., None]
        weights: Tensor = (values * self.scales.float()[..., None]).flatten(-2)
        return weights if self.gain is None else weights * self.gain[..., None]


def unpack_fields(words: Tensor, bits: int) -> Tensor:  # [..., W] int32 -> [..., W * 32 / bits] uint8
    data = words.reshape(-1).contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    return data if bits == 8 else torch.stack((data & 15, data >> 4), -1).flatten(-2)


def pack_fields(fields: Tensor, bits: int) -> Tensor:  # the inverse of unpack_fields
    data = fields.contiguous()
    if bits == 4:
        pairs = data.view(torch.int16)
        data = (pairs | pairs >> 4).to(torch.uint8)
    return data.view(torch.int32)
