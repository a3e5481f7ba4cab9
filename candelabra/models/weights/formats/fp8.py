"""E4M3 weights, with a scale for each tensor, row, group or block. All tools multiply by it."""

from typing import Any

import torch

from candelabra.models.weights.formats.module import FLOATS, Module
from candelabra.models.weights.formats.scales import grid, group_size, normalized
from candelabra.models.weights.stored import Stored
from candelabra.ops.weight import Weight

BLOCK = [128, 128]


def read(module: Module, codes: str, config: dict[str, Any]) -> Stored:
    words = module.words(codes, 8, torch.float8_e4m3fn)
    suffix = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"
    blocks = grid(module, suffix, [*FLOATS, torch.uint8])
    if blocks.dtype == torch.uint8:  # MXFP8
        blocks = (blocks.float() - 127).exp2()
    down, across = blocks.shape[-2:]
    declared = [0, 0] if down == module.rows else _block(config)
    height = group_size(module.name, module.rows, down, declared[0])
    group = group_size(module.name, module.columns, across, declared[1])
    scales, gain = normalized(blocks)
    scales = scales.repeat_interleave(height, -2)[..., : module.rows, :]
    gain = gain.repeat_interleave(height, -1)[..., : module.rows]
    return Stored(Weight("fp8", words, scales, gain=gain), group, fetch=module.fetch)


def _block(config: dict[str, Any]) -> list[int]:
    groups, sizes = config.get("config_groups"), [config.get("weight_block_size")]
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": {"block_structure": size}}:
                sizes.append(size)
    return next((size for size in sizes if isinstance(size, list) and len(size) == 2), BLOCK)
