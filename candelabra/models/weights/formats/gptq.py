"""GPTQ: int32 words packed along the inputs, with a scale and a zero point for each group of inputs.

qweight [K * bits / 32, N], scales [G, N], qzeros [G, N * bits / 32], and for act-order g_idx [K].
"""

import re
from functools import partial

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
    require_config,
)
from candelabra.models.weights.formats.entries import HARMLESS, Each, Matching, Rules, any_value, require_type
from candelabra.models.weights.formats.matrix_tensors import MatrixTensors
from candelabra.models.weights.formats.scales import (
    grid_shape,
    group_size,
    likely_group_size,
    narrowed,
    read_act_order,
)
from candelabra.models.weights.stored import Stored
from candelabra.ops.weight import Weight, unpack_fields
from candelabra.pretrained.resolved import Json

ONES = {4: 0x11111111, 8: 0x01010101}  # by bits: a word with 1 in every field

# The same tools write AWQ, with the same entries. `check` looks into those that name the layout.
MODULE_ENTRIES = HARMLESS | any_value("format checkpoint_format") | {"data_type": Matching("int|fp|float")}
ENTRIES: Rules = MODULE_ENTRIES | {
    **any_value("version is_marlin_format"),
    "method": Matching("gptq|awq"),
    "data_type": Matching("int"),
    "pack_dtype": Matching("int32"),
    "backend": Matching("(?!llm-awq).*"),  # that one packs in another order
    "dynamic": Each(MODULE_ENTRIES),
    "extra_config": Each(MODULE_ENTRIES),
    "regex_config": Each(MODULE_ENTRIES),
}


class Gptq(TensorLayout, QuantMethod):
    codes = ("qweight",)
    name = "gptq"
    entries = ENTRIES

    def matches(self, tensors: MatrixTensors) -> bool:
        return tensors.has("qweight") and not is_packed_along_outputs(tensors)

    def scheme(self, tensors: MatrixTensors, declared: Scheme) -> Scheme:
        count, rows = grid_shape(tensors, "scales")
        _, zero_words = grid_shape(tensors, "qzeros")
        bits = 8 if 4 * zero_words >= rows else 4  # a word holds the zero points of four rows, or of eight
        columns = tensors.shape("qweight")[0] * 32 // bits
        return Scheme(INTEGER_KINDS[bits], likely_group_size(columns, count, declared.group), declared.zeros)

    def read(self, tensors: MatrixTensors, rows: int, columns: int, settings: Json) -> Stored:
        require_config(tensors, settings)
        name = tensors.name
        scales, gain = narrowed(tensors.read("scales", None, rows).mT)
        count = scales.shape[-1]
        words = tensors.open("qweight", None, rows, dtypes=[torch.int32])
        bits = words.shape[-2] * 32 // columns
        if bits not in INTEGER_KINDS or words.shape[-2] * 32 != bits * columns:
            raise CandelabraError(
                f"{name}.qweight ({list(words.shape)}) is not 4-bit or 8-bit GPTQ for {columns} inputs; "
                f"the config says {settings.get('bits')} bits"
            )
        zero_words = tensors.read("qzeros", count, ceil_div(rows * bits, 32), dtypes=[torch.int32])
        if settings.get("sym", True):
            _require_symmetric(zero_words, bits, name)
            zeros = None
        else:
            zeros = _zero_points(zero_words, bits, settings)[..., :rows].mT
        group = group_size(name, columns, count, settings.get("group_size"))
        if settings.get("desc_act") and count > 1 and not tensors.has("g_idx"):
            raise CandelabraError(f"the checkpoint lacks the tensor {name}.g_idx, which `desc_act` needs")
        weight = Weight(INTEGER_KINDS[bits], words.mT, scales, zeros, gain=gain)
        groups = read_act_order(tensors, "g_idx", columns, group)
        return Stored(weight, group, groups, partial(tensors.fetch, "qweight"))

    def check(self, config: Json) -> None:
        check_dynamic(config)
        super().check(config)
        if (version := _version(config)) not in ("gptq", "gptq_v2"):
            raise CandelabraError(f"the GPTQ layout `{version}` is not supported, only gptq and gptq_v2")

    def settings(self, config: Json, module: str) -> Json:
        return config | (dynamic_overrides(config, module) or {})

    def declared(self, config: Json, module: str) -> Scheme:
        if dynamic_overrides(config, module) is None or (module == "lm_head" and not config.get("lm_head")):
            return PLAIN
        return scheme_of_settings(self.settings(config, module))


def is_packed_along_outputs(tensors: MatrixTensors) -> bool:
    """AWQ's tensors have GPTQ's names, but its qweight has one word for every eight outputs."""
    if not tensors.has("scales"):
        return False
    _, rows = grid_shape(tensors, "scales")
    _, words = grid_shape(tensors, "qweight")
    return 8 * words == rows


def scheme_of_settings(settings: Json) -> Scheme:
    return integer_scheme(settings.get("bits", 4), settings.get("group_size", -1), settings.get("sym", True))


def check_dynamic(config: Json) -> None:
    """`dynamic` maps patterns of module names to overrides. `-:` before a pattern leaves its modules out."""
    require_type(config, "dynamic", dict[str, Json])
    for pattern in config.get("dynamic") or {}:
        try:
            re.compile(_without_sign(pattern))
        except re.error:
            raise CandelabraError(f"`{pattern}` in the `dynamic` map is not a regular expression") from None


def dynamic_overrides(config: Json, module: str) -> Json | None:
    """Those of the first pattern in `dynamic` that fits the module; None if that one leaves it out."""
    for pattern, overrides in (config.get("dynamic") or {}).items():
        if re.match(_without_sign(pattern), module):
            return None if pattern.startswith("-:") else overrides
    return {}


def _without_sign(pattern: str) -> str:
    return pattern.removeprefix("-:").removeprefix("+:")


def _version(settings: Json) -> str:
    default = "marlin" if settings.get("is_marlin_format") else "gptq"
    return str(settings.get("checkpoint_format") or settings.get("format") or default)


def _zero_points(words: Tensor, bits: int, settings: Json) -> Tensor:  # [G, W] int32 -> [G, W * 32 / bits]
    # v1 subtracts one from every field of the whole word, so a zero point of 0 borrows from the next.
    return unpack_fields(words if _version(settings) == "gptq_v2" else words + ONES[bits], bits)


def _require_symmetric(words: Tensor, bits: int, name: str) -> None:
    """All must be the middle code. Either version will do: Qwen's uploads are v2 and do not say so."""
    middle = ONES[bits] << (bits - 1)
    low, high = (int(word) & 0xFFFFFFFF for word in words.aminmax())
    if low != high or low not in (middle, middle - ONES[bits]):
        raise CandelabraError(f"{name}.qzeros is not symmetric, though the config says `sym`")
