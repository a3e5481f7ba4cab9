"""AutoRound saves in the layout of GPTQ, AWQ or compressed-tensors. Only its config is its own."""

import re
from contextlib import suppress

from candelabra.models.weights.formats.base import QuantMethod, Scheme
from candelabra.models.weights.formats.entries import HARMLESS, Each, Matching, Rules, require_type
from candelabra.models.weights.formats.gptq import scheme_of_settings
from candelabra.pretrained.resolved import Json

PACKINGS = Matching(
    r"auto|(auto_round:)?(auto_round|(auto_)?gptq(model)?|(auto_)?awq|llm_compressor|fp8(_static)?|exllamav2|"
    r"triton(v2)?|[mn][xv]_?fp\d?)(:(exllamav2|tritonv2|marlin|gemm))?"
)
MODULE_ENTRIES = HARMLESS | {
    "data_type": Matching(r"int|b?fp?(8|16)?|float(16)?|mx_?fp[48]?(_rceil)?|nv_?fp4?")
}
ENTRIES: Rules = MODULE_ENTRIES | {
    "packing_format": PACKINGS,
    "backend": PACKINGS,
    "fmt": Matching("e4m3"),
    "extra_config": Each(MODULE_ENTRIES),
    "regex_config": Each(MODULE_ENTRIES),
}
PATTERN_CHARACTER = re.compile(r"[*+?\\^$|(\[]")


class AutoRound(QuantMethod):
    name = "auto-round"
    entries = ENTRIES

    def check(self, config: Json) -> None:
        require_type(config, "extra_config", dict[str, Json])
        require_type(config, "packing_format", str)
        require_type(config, "backend", str)
        super().check(config)

    def settings(self, config: Json, module: str) -> Json:
        """As a GPTQ config would spell them."""
        packing = config.get("packing_format") or config.get("backend") or "auto_round:auto_gptq"
        is_v1 = "gptq" in packing and "gptqmodel" not in packing
        return config | {"checkpoint_format": "gptq" if is_v1 else "gptq_v2"} | _overrides(config, module)

    def declared(self, config: Json, module: str) -> Scheme:
        """A module outside the quantized blocks is plain, unless it has an override, as the head may."""
        blocks = config.get("block_name_to_quantize") or "model."
        if not module.startswith(tuple(blocks.split(",") if isinstance(blocks, str) else blocks)):
            config = config | {"bits": 16}
        return scheme_of_settings(self.settings(config, module))


def _overrides(config: Json, module: str) -> Json:
    """The keys of `extra_config` are the names of modules, or regular expressions. A name wins."""
    extra: dict[str, Json] = config.get("extra_config") or {}
    if module in extra:
        return extra[module]
    for key, overrides in extra.items():
        with suppress(re.error):
            if PATTERN_CHARACTER.search(key) and re.search(key, module):
                return overrides
    return {}
