"""GPTQ: int32 words packed along the inputs, with a scale and a zero point for each group of inputs."""

import re
from typing import Any

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError
from candelabra.models.weights.formats import auto_round
from candelabra.models.weights.formats.groups import act_order
from candelabra.models.weights.formats.module import Module
from candelabra.models.weights.formats.scales import group_size, narrowed
from candelabra.models.weights.stored import Stored
from candelabra.ops.weight import Weight, unpack_fields

ONES = {4: 0x11111111, 8: 0x01010101}  # a word with 1 in every field


def check(config: dict[str, Any]) -> None:
    layout = _layout(config)
    if layout not in ("gptq", "gptq_v2"):
        raise CandelabraError(f"the GPTQ layout `{layout}` is not supported, only gptq and gptq_v2")
    for pattern in config.get("dynamic") or {}:
        try:
            re.compile(pattern.removeprefix("-:").removeprefix("+:"))
        except re.error:
            raise CandelabraError(f"`{pattern}` in the `dynamic` map is not a regular expression") from None


def settings_for(config: dict[str, Any], name: str) -> dict[str, Any] | None:
    """The config with this module's overrides; None if its `dynamic` map excludes the module."""
    if config.get("quant_method") == "auto-round":
        return auto_round.settings_for(config, name)
    for pattern, overrides in (config.get("dynamic") or {}).items():
        if re.match(pattern.removeprefix("-:").removeprefix("+:"), name):
            return None if pattern.startswith("-:") else config | overrides
    return config


def read(module: Module, config: dict[str, Any]) -> Stored:
    name, rows, columns = module.name, module.rows, module.columns
    settings = settings_for(config, name) or config
    words = module.codes("qweight", None, rows, dtypes=[torch.int32])
    bits = words.shape[-2] * 32 // columns
    if bits not in ONES or words.shape[-2] * 32 != bits * columns:
        raise CandelabraError(
            f"{name}.qweight ({list(words.shape)}) is not 4-bit or 8-bit GPTQ for {columns} inputs; "
            f"the config says {settings.get('bits')} bits"
        )
    scales, gain = narrowed(module.tensor("scales", None, rows).mT)
    count = scales.shape[-1]
    zeros = module.tensor("qzeros", count, ceil_div(rows * bits, 32), dtypes=[torch.int32])
    points = _zero_points(zeros, bits, settings, name)
    points = None if points is None else points[..., :rows].mT
    weight = Weight("int4" if bits == 4 else "int8", words.mT, scales, points, gain=gain)
    group = group_size(name, columns, count, settings.get("group_size") or 0)
    if settings.get("desc_act") and count > 1 and not module.has("g_idx"):
        raise CandelabraError(f"the checkpoint lacks the tensor {name}.g_idx, which `desc_act` needs")
    return Stored(weight, group, act_order(module, "g_idx", group), module.fetch)


def _layout(config: dict[str, Any]) -> str:
    marlin = "marlin" if config.get("is_marlin_format") else "gptq"
    return str(config.get("checkpoint_format") or config.get("format") or marlin)


def _zero_points(words: Tensor, bits: int, settings: dict[str, Any], name: str) -> Tensor | None:
    if not settings.get("sym", True):
        # v1 subtracts one from every field of the whole word, so a zero point of 0 borrows from the next.
        return unpack_fields(words if _layout(settings) == "gptq_v2" else words + ONES[bits], bits)
    if not words.is_meta:
        # Qwen's own uploads hold v2 zeros without saying so. Either way, a symmetric zero is the middle code.
        middle = ONES[bits] << bits - 1
        low, high = (int(word) & 0xFFFFFFFF for word in words.aminmax())
        if low != high or low not in (middle, middle - ONES[bits]):
            raise CandelabraError(f"{name}.qzeros is not symmetric, though the config says `sym`")
    return None
