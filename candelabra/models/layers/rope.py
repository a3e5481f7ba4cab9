"""Rotary frequencies, with the scalings that stretch a model's context."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from candelabra.errors import CandelabraError
from candelabra.models.config import ModelConfig


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor  # [turned dims / 2] fp32
    magnitude: float
    context: int


def make_rope(config: ModelConfig) -> Rope:
    rope = config.rope
    dims = int(config.head_dim * rope["partial_rotary_factor"])
    if dims % 2 or not 0 < dims <= config.head_dim:
        raise CandelabraError(
            f"`partial_rotary_factor` would turn {dims} of a head's {config.head_dim} values"
        )
    plain = 1 / rope["rope_theta"] ** (torch.arange(0, dims, 2).float() / dims)
    kind = rope["rope_type"]
    trained = rope.get("original_max_position_embeddings") or config.context
    factor = rope.get("factor") or config.context / trained
    magnitude, context = 1.0, config.context

    # Each scaling slows some share of each frequency by `factor`.
    if kind == "default":
        return Rope(plain, magnitude, context)
    if kind == "linear":
        slowed = torch.ones_like(plain)
    elif kind == "llama3":
        low, high = rope.get("low_freq_factor", 1), rope.get("high_freq_factor", 4)
        slowed = (high - plain * trained / math.tau) / (high - low)
    elif kind == "yarn":
        first, last = (
            dims / 2 * math.log(trained / (turns * math.tau), rope["rope_theta"])
            for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
        )
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, dims - 1)
        slowed = (torch.arange(dims // 2) - first) / max(last - first, 1e-3)
        magnitude = rope.get("attention_factor") or _yarn_magnitude(rope, factor)
        context = max(context, int(trained * factor))
    else:
        raise CandelabraError(f"the rope scaling `{kind}` is not one of linear, llama3 and yarn")
    return Rope(torch.lerp(plain, plain / factor, slowed.clamp(0, 1)), magnitude, context)


def _yarn_magnitude(rope: dict[str, Any], factor: float) -> float:
    above, below = rope.get("mscale"), rope.get("mscale_all_dim")
    growth = 0.1 * math.log(max(factor, 1))
    return float((1 + above * growth) / (1 + below * growth)) if above and below else 1 + growth
