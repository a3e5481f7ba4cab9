"""E4M3 weights, with a scale for each tensor, row, group or block.

weight [N, K], and weight_scale or weight_scale_inv. Whatever its name, every tool multiplies by the scale.
"""

from functools import partial

import torch

from candelabra.models.weights.formats import auto_round, compressed_tensors
from candelabra.models.weights.formats.base import PLAIN, QuantMethod, Scheme, TensorLayout
from candelabra.models.weights.formats.entries import Each, Matching, Rules, any_value
from candelabra.models.weights.formats.matrix_tensors import MatrixTensors
from candelabra.models.weights.formats.scales import (
    E8M0_BIAS,
    grid_shape,
    group_size,
    likely_group_size,
    normalized,
    read_grid,
)
from candelabra.models.weights.stored import Stored
from candelabra.models.weights.tensors import FLOATS
from candelabra.ops.weight import Weight
from candelabra.pretrained.resolved import Json

SCALES = "weight_scale_inv", "weight_scale"
USUAL_BLOCK = 128  # rows, and columns

ENTRIES: Rules = {
    **auto_round.ENTRIES,  # it writes this format too, with its own entries
    "method": Matching("fp8"),
    "format": Matching("float8_e4m3fn"),
    "checkpoint_format": Matching("fp8|float8_e4m3fn"),
    "scale_fmt": Matching("float|ue8m0"),
    "expert_dtype": Matching("fp8"),
    "config_groups": Each(compressed_tensors.GROUP_ENTRIES),
    **any_value("weight_per_tensor act_per_tensor"),
}


class Fp8(TensorLayout, QuantMethod):
    codes = ("weight_packed", "weight")
    name = "fp8"
    entries = ENTRIES

    def matches(self, tensors: MatrixTensors) -> bool:
        return tensors.holds(tensors.first_of(*self.codes), torch.float8_e4m3fn)

    def scheme(self, tensors: MatrixTensors, declared: Scheme) -> Scheme:
        columns = tensors.shape(tensors.first_of(*self.codes))[-1]
        _, across = grid_shape(tensors, tensors.first_of(*SCALES))
        return Scheme("fp8", likely_group_size(columns, across, declared.group or USUAL_BLOCK))

    def read(self, tensors: MatrixTensors, rows: int, columns: int, settings: Json) -> Stored:
        codes = tensors.first_of(*self.codes)
        words = tensors.open_words(codes, rows, columns, bits=8)
        grid = read_grid(tensors, tensors.first_of(*SCALES), [*FLOATS, torch.uint8])
        if grid.dtype == torch.uint8:  # MXFP8
            grid = (grid.float() - E8M0_BIAS).exp2()
        down, across = grid.shape[-2:]
        block_rows, block_columns = (0, 0) if down == rows else _block_size(settings)
        height = group_size(tensors.name, rows, down, block_rows)
        group = group_size(tensors.name, columns, across, block_columns)
        scales, gain = normalized(grid)
        # Each row of a block gets its own copy of the scale.
        scales = scales.repeat_interleave(height, -2)[..., :rows, :]
        gain = gain.repeat_interleave(height, -1)[..., :rows]
        return Stored(Weight("fp8", words, scales, gain=gain), group, fetch=partial(tensors.fetch, codes))

    def declared(self, config: Json, module: str) -> Scheme:
        return PLAIN if module == "lm_head" else Scheme("fp8", (config.get("weight_block_size") or [0])[-1])


def _block_size(settings: Json) -> list[int]:
    """Rows and columns, from where any of the tools puts them."""
    groups, sizes = settings.get("config_groups"), [settings.get("weight_block_size")]
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": {"block_structure": size}}:
                sizes.append(size)
    return next((size for size in sizes if isinstance(size, list) and len(size) == 2), [USUAL_BLOCK] * 2)
