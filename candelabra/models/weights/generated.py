"""Random weights, with which `candelabra check --run` and the benchmarks run a model that is not at hand."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from candelabra.models.config import ModelConfig
from candelabra.models.weights.files import WeightFiles
from candelabra.models.weights.formats.base import Scheme, empty_weight
from candelabra.models.weights.shapes import Shapes
from candelabra.ops.weight import Weight

# The root mean square of the values that random codes stand for, before they are scaled.
SPREAD = {"int4": 4.6, "int5": 9.2, "int6": 18.5, "int8": 74.0, "fp4": 2.9, "fp8": 0.33}
SUBSCALE = 32  # the mean of random ones
# An int32 mask that clears the top bit of the exponent in each of four E4M3 codes, so that none is NaN.
SMALL_FP8 = 0xB7B7B7B7 - (1 << 32)


class Generated(Shapes):
    """`Shapes`, filled with random values. A name seeds its values, so the ranks' shards make one model."""

    def __init__(
        self,
        config: ModelConfig,
        device: torch.device | str = "meta",
        scheme: Callable[[str], Scheme] | None = None,
        saved: WeightFiles | None = None,
    ) -> None:
        """`scheme` gives each module's format, in place of what the headers or the config say."""
        super().__init__(config, saved)
        self._device = torch.device(device)
        self.scheme = scheme or self.scheme

    def tensor(self, name: str, *shape: int) -> Tensor:
        values = 0.3 * torch.randn(shape, generator=_generator(name, torch.device("cpu")))
        # A norm should multiply by about 1. DeltaNet's is the one that never adds an offset to its weight.
        if name.endswith("linear_attn.norm.weight"):
            return values + 1
        if name.endswith("norm.weight"):
            return values + (1 - self._config.family.norm_offset)
        return values

    def _weight(self, module: str, scheme: Scheme, shape: tuple[int, ...]) -> Weight:
        weight = empty_weight(scheme, shape, self._device)
        if not weight.codes.is_meta:
            _randomize(weight, _generator(module, self._device))
        return weight


def _generator(name: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


def _randomize(weight: Weight, generator: torch.Generator) -> None:
    """Outputs come out about as large as inputs, so that no activation overflows."""
    size = weight.columns**-0.5
    if weight.scales is None:
        weight.codes.normal_(0, size, generator=generator)
        return
    weight.codes.random_(-(1 << 31), 1 << 31, generator=generator)
    if weight.kind == "fp8":
        weight.codes.bitwise_and_(SMALL_FP8)
    scales = torch.rand(weight.scales.shape, generator=generator, device=generator.device) + 0.5
    step = size / (max(weight.levels) / 2 if weight.levels else SPREAD[weight.kind])
    if weight.high_bits is not None:
        weight.high_bits.random_(generator=generator)
    if weight.subscales is not None:
        weight.subscales.random_(SUBSCALE // 2, 3 * SUBSCALE // 2, generator=generator)
        step /= SUBSCALE
    if weight.gain is not None:
        weight.gain.fill_(step)
    else:  # random integer codes average half a step below their zero point: scales of both signs cancel that
        scales *= step * torch.randn(scales.shape, generator=generator, device=generator.device).sign()
    weight.scales.copy_(scales)
    if weight.minimums is not None:  # in the middle of the codes
        weight.minimums.copy_(scales * (1 << (weight.bits - 1)))
    if weight.subminimums is not None and weight.subscales is not None:
        weight.subminimums.copy_(weight.subscales)
    if weight.zeros is not None:
        middle = 1 << (weight.bits - 1)
        weight.zeros.random_(middle - 1, middle + 1, generator=generator)
