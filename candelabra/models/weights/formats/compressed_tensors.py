"""compressed-tensors: its config, and its integer weights. Its floats are in the layouts of `fp8` and `fp4`.

weight_packed [N, K * bits / 32] int32 or weight [N, K] int8, weight_scale [N, G], and perhaps
weight_zero_point and, for act-order, weight_g_idx [K].
"""

import re

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError
from candelabra.models.weights.formats.base import (
    INTEGER_KINDS,
    PLAIN,
    QuantMethod,
    Scheme,
    TensorLayout,
    integer_scheme,
)
from candelabra.models.weights.formats.entries import ANY, HARMLESS, Each, Matching, Rules, any_value
from candelabra.models.weights.formats.matrix_tensors import MatrixTensors
from candelabra.models.weights.formats.scales import (
    grid_shape,
    group_size,
    likely_group_size,
    narrowed,
    read_act_order,
    read_grid,
)
from candelabra.models.weights.stored import Stored
from candelabra.ops.weight import BITS, Weight, unpack_fields
from candelabra.pretrained.resolved import Json

SIGN_BITS = 0x80808080 - (1 << 32)  # of the four bytes in an int32

SAVED_AS = Matching("dense|mixed-precision|(int|float|naive|pack|nvfp4-pack|mxfp4-pack|mxfp8)-quantized")
GROUP_ENTRIES: Rules = HARMLESS | {
    "format": SAVED_AS,
    "weights": {
        **any_value("num_bits symmetric group_size block_structure actorder dynamic scale_dtype zp_dtype"),
        **any_value("observer observer_kwargs"),
        "type": Matching("int|float"),
        "strategy": Matching("tensor|channel|group|tensor_group|block"),
    },
}
ENTRIES: Rules = HARMLESS | {
    "version": ANY,
    "format": SAVED_AS,
    "quantization_status": Matching("compressed|frozen|decompressed"),
    "config_groups": Each(GROUP_ENTRIES),
    # Zeros that are stored like any other weight need nothing from us.
    "sparsity_config": {
        **any_value("global_sparsity sparsity_structure registry_requires_subclass targets ignore"),
        "format": Matching("dense"),
    },
    # A rotation that was folded into the weights on both of its sides needs nothing either.
    "transform_config": {
        "config_groups": Each(
            any_value("type randomize requires_grad head_dim precision")
            | {"apply": any_value("targets ignore inverse") | {"location": Matching("weight_(in|out)put")}}
        )
    },
}


class CompressedTensors(TensorLayout, QuantMethod):
    codes = ("weight_packed", "weight")
    optional = ("weight_shape",)
    name = "compressed-tensors"
    entries = ENTRIES

    def matches(self, tensors: MatrixTensors) -> bool:
        return tensors.holds(tensors.first_of(*self.codes), torch.int32, torch.int8)

    def scheme(self, tensors: MatrixTensors, declared: Scheme) -> Scheme:
        codes = tensors.first_of(*self.codes)
        width = tensors.shape(codes)[-1]
        # Only the matrix's true shape says how many fields a word has.
        if tensors.dtype(codes) == torch.int8:
            columns = width
        elif tensors.has("weight_shape"):
            columns = int(read_grid(tensors, "weight_shape", [torch.int64, torch.int32]).flatten()[-1])
        else:
            columns = width * 32 // BITS.get(declared.kind, 4)
        _, count = grid_shape(tensors, "weight_scale")
        kind = INTEGER_KINDS[8 if columns <= 4 * width else 4]
        return Scheme(kind, likely_group_size(columns, count), tensors.has("weight_zero_point"))

    def read(self, tensors: MatrixTensors, rows: int, columns: int, settings: Json) -> Stored:
        name, codes = tensors.name, tensors.first_of(*self.codes)
        dtype, (_, width) = tensors.dtype(codes), grid_shape(tensors, codes)
        bits = 8 * dtype.itemsize * width // columns
        if bits not in INTEGER_KINDS:
            raise CandelabraError(f"{name} has {bits}-bit weights; only 4 and 8 bits are supported")
        words = tensors.open_words(codes, rows, columns, bits)
        grid = read_grid(tensors, "weight_scale")
        if group_size(name, rows, grid.shape[-2]) not in (1, rows):
            raise CandelabraError(f"{name} has integer weights in blocks, which is not supported")
        scales, gain = narrowed(grid.expand(*tensors.stack, rows, -1))
        zeros = _zero_points(tensors, bits, scales) if tensors.has("weight_zero_point") else None
        group = group_size(name, columns, scales.shape[-1])

        def fetch(view: Tensor) -> Tensor:
            """Our codes are unsigned, like packed fields. Flipping a signed byte's top bit adds 128."""
            values = tensors.fetch(codes, view)
            return values ^ SIGN_BITS if dtype == torch.int8 else values

        weight = Weight(INTEGER_KINDS[bits], words, scales, zeros, gain=gain)
        return Stored(weight, group, read_act_order(tensors, "weight_g_idx", columns, group), fetch)

    def declared(self, config: Json, module: str) -> Scheme:
        """A group that names the module comes before one that takes every `Linear`."""
        groups = list((config.get("config_groups") or {}).values())
        matching = [group for group in groups if _is_named(module, group.get("targets", []))]
        matching += [group for group in groups if "Linear" in group.get("targets", [])]
        weights = matching[0].get("weights") if matching else None
        if not weights or _is_named(module, config.get("ignore") or []):
            return PLAIN
        size = weights.get("group_size") or (weights.get("block_structure") or [0])[-1]
        if weights.get("type") == "float":
            return Scheme("fp4" if weights.get("num_bits") == 4 else "fp8", size)
        return integer_scheme(weights.get("num_bits", 8), size, weights.get("symmetric", True))


def _is_named(module: str, targets: list[str]) -> bool:
    patterns = (target.removeprefix("re:") for target in targets if target.startswith("re:"))
    return module in targets or any(re.match(pattern, module) for pattern in patterns)


def _zero_points(tensors: MatrixTensors, bits: int, scales: Tensor) -> Tensor:  # both [N, G]
    """They are saved as signed bytes, or packed along the outputs."""
    suffix, (rows, count) = "weight_zero_point", scales.shape[-2:]
    if tensors.dtype(suffix) == torch.int8:
        signed = read_grid(tensors, suffix, [torch.int8])
        return (signed.int() + (1 << (bits - 1))).to(torch.uint8).expand_as(scales)
    words = tensors.read(suffix, ceil_div(rows * bits, 32), count, dtypes=[torch.int32])
    return unpack_fields(words.mT, bits)[..., :rows].mT
