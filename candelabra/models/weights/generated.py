"""Weights made from config.json alone: shapes on `meta` to plan with, or random ones to measure with."""

import re
import zlib
from collections.abc import Callable
from copy import copy
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError
from candelabra.models.config import ModelConfig
from candelabra.models.weights import formats
from candelabra.models.weights.formats import gptq
from candelabra.models.weights.stored import Stored
from candelabra.ops.weight import BITS, Kind, Weight

Json = dict[str, Any]
# The embedding is never quantized, and the loader makes routers and the vision tower plain.
ALWAYS_PLAIN = (".embed_tokens", ".gate", ".shared_expert_gate", ".router.layer")
SPREAD = {"int4": 4.6, "int8": 74.0, "fp4": 2.9, "fp8": 0.33}  # of the values in random codes
SMALL_FP8 = 0xB7B7B7B7 - (1 << 32)  # clears the top bit of each exponent, so that no code is NaN


class Scheme(NamedTuple):
    """How a matrix is quantized."""

    kind: Kind = "plain"
    group: int = 0  # columns that share a scale; 0 or less is all
    zeros: bool = False
    dtype: torch.dtype = torch.bfloat16  # of a plain one


PLAIN = Scheme()


class Generated:
    """A `Source`. Equal names give equal values, so the ranks' shards make one model."""

    def __init__(
        self,
        config: ModelConfig,
        device: torch.device | str = "meta",
        scheme: Callable[[str], Scheme] | None = None,
    ) -> None:
        """`scheme` gives a module's format, where something better is known than what the config declares."""
        self._config, self._device = config, torch.device(device)
        self.scheme = scheme or partial(declared_scheme, config.quantization)

    def on(self, device: torch.device) -> "Generated":
        """The same shapes and formats, with random values there."""
        twin = copy(self)
        twin._device = device
        return twin

    def has(self, module: str) -> bool:
        if module == "model.language_model.embed_tokens":  # exports of the text model alone drop that level
            names = str(self._config.quantization)
            return self._config.family.has_vision and not re.search(r"\bmodel\.layers", names)
        if module.startswith("lm_head"):
            return not self._config.tied or self.scheme("lm_head").kind != "plain"
        return not module.endswith("_scale")  # so experts come stacked, and an fp8 cache is not scaled

    def tensor(self, name: str, *shape: int) -> Tensor:
        """On the host even beside `meta`, as the loader computes with these."""
        if self._device.type == "meta":
            return torch.zeros(shape)
        values = 0.3 * torch.randn(shape, generator=_generator(name, torch.device("cpu")))
        if name.endswith("linear_attn.norm.weight"):
            return values + 1
        return values + (1 - self._config.family.norm_offset) * name.endswith("norm.weight")

    def matrix(self, module: str, *shape: int, bias: bool = False) -> Stored:
        # Configs name the experts one by one.
        name = re.sub(r"experts\.(gate|down)(_up)?_proj$", r"experts.0.\1_proj", module)
        kind, group, zeros, dtype = self.scheme(name)
        if kind != "plain" and (name.endswith(ALWAYS_PLAIN) or "visual." in name):
            kind, group, zeros, dtype = PLAIN
        *rows, columns = shape
        group = min(group, columns) if group > 0 else columns
        empty = partial(torch.empty, *rows, device=self._device)
        if kind == "plain":
            weight = Weight(kind, empty(columns, dtype=dtype))
        else:
            groups = ceil_div(columns, group)
            weight = Weight(
                kind,
                codes=empty(columns * BITS[kind] // 32, dtype=torch.int32),
                scales=empty(groups, dtype=torch.float8_e4m3fn if kind == "fp4" else torch.float16),
                zeros=empty(groups, dtype=torch.uint8) if zeros else None,
                gain=empty(dtype=torch.float32) if kind in ("fp4", "fp8") else None,
            )
        if self._device.type != "meta":
            _randomize(weight, _generator(module, self._device))
        if bias:
            weight = weight.replace(bias=self.tensor(f"{module}.bias", *rows))
        return Stored(weight, 0 if kind == "plain" else group)

    def read_ahead(self, module: str, rank: int, ranks: int) -> None:
        pass

    def release(self) -> None:
        pass

    def finish(self) -> None:
        pass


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
    step = size / SPREAD[weight.kind]
    if weight.gain is not None:
        weight.gain.fill_(step)
    else:  # integer codes lie half a step off centre on average, which the signs cancel
        scales *= step * torch.randn(scales.shape, generator=generator, device=generator.device).sign()
    weight.scales.copy_(scales)
    if weight.zeros is not None:
        middle = 1 << weight.bits - 1
        weight.zeros.random_(middle - 1, middle + 1, generator=generator)


def declared_scheme(config: Json, module: str) -> Scheme:
    """What `quantization_config` says of a module. It is a good guess; only the tensors are certain."""
    if not config:
        return PLAIN
    formats.check(config)
    # Whole dotted segments: `mlp.gate` must not catch `mlp.gate_proj`.
    excluded = [*(config.get("modules_to_not_convert") or []), *(config.get("ignored_layers") or [])]
    dotted = f".{module}."
    if any(
        fnmatchcase(module, name) if "*" in name else name in module and f".{name}." in dotted
        for name in excluded
    ):
        return PLAIN
    return METHODS[config["quant_method"]](config, module)


def _integers(bits: int, group: int, symmetric: bool) -> Scheme:
    if bits >= 16:
        return PLAIN
    if bits not in (4, 8):
        raise CandelabraError(f"{bits}-bit weights are not supported, only 4-bit and 8-bit ones")
    return Scheme("int4" if bits == 4 else "int8", group, not symmetric)


def _gptq(config: Json, module: str) -> Scheme:
    settings = gptq.settings_for(config, module)
    if settings is None or (module == "lm_head" and not config.get("lm_head")):
        return PLAIN
    return _integers(settings.get("bits", 4), settings.get("group_size", -1), settings.get("sym", True))


def _auto_round(config: Json, module: str) -> Scheme:
    blocks = config.get("block_name_to_quantize") or "model."
    inside = module.startswith(tuple(blocks.split(",") if isinstance(blocks, str) else blocks))
    return _gptq(config | {"lm_head": True} | ({} if inside else {"bits": 16}), module)


def _awq(config: Json, module: str) -> Scheme:
    return _integers(config.get("bits", 4), config.get("group_size", 128), symmetric=False)


def _fp8(config: Json, module: str) -> Scheme:
    return Scheme("fp8", (config.get("weight_block_size") or [0])[-1])


def _mxfp4(config: Json, module: str) -> Scheme:
    return Scheme("fp4", 32) if ".experts." in module else PLAIN


def _modelopt(config: Json, module: str) -> Scheme:
    if any(fnmatchcase(module, glob) for glob in config.get("exclude_modules") or config.get("ignore") or []):
        return PLAIN
    if config.get("quant_algo") == "MIXED_PRECISION":
        layers = config.get("quantized_layers", {})
        config = layers.get(module) or layers.get(module.rsplit(".", 2)[0], {})  # experts may share one entry
    algorithm = config.get("quant_algo") or ""
    if "FP4" in algorithm:
        return Scheme("fp4", config.get("group_size") or (32 if "MX" in algorithm else 16))
    return Scheme("fp8", 128 * ("PB" in algorithm)) if "FP8" in algorithm else PLAIN


def _compressed_tensors(config: Json, module: str) -> Scheme:
    def names(targets: list[str]) -> bool:
        return module in targets or any(t.startswith("re:") and re.match(t[3:], module) for t in targets)

    groups = list((config.get("config_groups") or {}).values())
    matching = [group for group in groups if names(group.get("targets", []))]
    matching += [group for group in groups if "Linear" in group.get("targets", [])]
    weights = matching[0].get("weights") if matching else None
    if not weights or names(config.get("ignore") or []):
        return PLAIN
    group = weights.get("group_size") or (weights.get("block_structure") or [0])[-1]
    if weights.get("type") == "float":
        return Scheme("fp4" if weights.get("num_bits") == 4 else "fp8", group)
    return _integers(weights.get("num_bits", 8), group, weights.get("symmetric", True))


def _but_the_head(scheme: Callable[[Json, str], Scheme]) -> Callable[[Json, str], Scheme]:
    return lambda config, module: PLAIN if module == "lm_head" else scheme(config, module)


METHODS: dict[str, Callable[[Json, str], Scheme]] = {
    "gptq": _gptq,
    "auto-round": _auto_round,
    "awq": _but_the_head(_awq),
    "fp8": _but_the_head(_fp8),
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
}
