"""GPTQ: int32 words packed along the inputs, with a scale and a zero point for each group of inputs."""

import re
from functools import cache
from typing import Any

import torch
from torch import Tensor

from candelabra.errors import CandelabraError
from candelabra.models.checkpoint import Checkpoint
from candelabra.models.stored import Stored
from candelabra.ops.weight import Weight, unpack_fields

ONES = {4: 0x11111111, 8: 0x01010101}  # a word with 1 in every field


def check(config: dict[str, Any]) -> None:
    layout = _layout(config)
    if layout not in ("gptq", "gptq_v2"):
        raise CandelabraError(f"the GPTQ layout `{layout}` is not supported, only gptq and gptq_v2")


def settings_for(config: dict[str, Any], name: str) -> dict[str, Any] | None:
    """The config with this module's overrides; None if its `dynamic` map excludes the module."""
    for pattern, overrides in (config.get("dynamic") or {}).items():
        if re.match(pattern.removeprefix("-:").removeprefix("+:"), name):
            return None if pattern.startswith("-:") else config | overrides
    return config


def read(checkpoint: Checkpoint, config: dict[str, Any], name: str, shape: tuple[int, ...]) -> Stored:
    if not config:
        raise CandelabraError(f"{name} is quantized, but config.json has no `quantization_config`")
    *stack, rows, columns = shape
    settings = settings_for(config, name) or config
    words = checkpoint.tensor(f"{name}.qweight", *stack, None, rows)
    bits = words.shape[-2] * 32 // columns
    if bits not in ONES or words.dtype != torch.int32 or words.shape[-2] * 32 != bits * columns:
        raise CandelabraError(
            f"{name}.qweight ({list(words.shape)}) is not 4-bit or 8-bit GPTQ for {columns} inputs; "
            f"the config says {settings.get('bits')} bits"
        )
    scales = checkpoint.tensor(f"{name}.scales", *stack, None, rows)
    count = scales.shape[-2]
    zeros = checkpoint.tensor(f"{name}.qzeros", *stack, count, -(-rows * bits // 32))
    points = _zero_points(zeros, bits, settings, name)
    weight = Weight(
        "int4" if bits == 4 else "int8",
        codes=words.mT,
        scales=scales.half().mT,
        zeros=None if points is None else points[..., :rows].mT,
    )

    group = settings.get("group_size", -1)
    if group <= 0 or -(-columns // group) != count:
        group = -(-columns // count)
    if f"{name}.g_idx" not in checkpoint:
        if settings.get("desc_act") and count > 1:
            raise CandelabraError(f"the checkpoint lacks the tensor {name}.g_idx, which `desc_act` needs")
        return Stored(weight, group)
    groups = checkpoint.tensor(f"{name}.g_idx", *stack, columns).int()
    if torch.equal(groups, _in_order(columns, group).expand_as(groups)):
        return Stored(weight, group)
    if groups.min() < 0 or groups.max() >= count:
        raise CandelabraError(f"{name}.g_idx names groups outside 0..{count - 1}")
    return Stored(weight, group, groups)


def _layout(config: dict[str, Any]) -> str:
    marlin = "marlin" if config.get("is_marlin_format") else "gptq"
    return str(config.get("checkpoint_format") or config.get("format") or marlin)


def _zero_points(words: Tensor, bits: int, settings: dict[str, Any], name: str) -> Tensor | None:
    if settings.get("sym", True):
        # Qwen's own uploads hold v2 zeros without saying so. Either way, a symmetric zero is the middle code.
        middle = ONES[bits] << bits - 1
        low, high = (int(word) & 0xFFFFFFFF for word in words.aminmax())
        if low == high and low in (middle, middle - ONES[bits]):
            return None
        raise CandelabraError(f"{name}.qzeros is not symmetric, though the config says `sym`")
    # v1 subtracts one from every field of the whole word, so a zero point of 0 borrows from its neighbour.
    return unpack_fields(words if _layout(settings) == "gptq_v2" else words + ONES[bits], bits)


@cache
def _in_order(columns: int, group: int) -> Tensor:
    return torch.arange(columns, dtype=torch.int32) // group
