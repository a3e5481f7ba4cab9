"""AutoRound saves in the layout of GPTQ, AWQ or compressed-tensors. Only its config is its own."""

import re
from contextlib import suppress
from typing import Any


def settings_for(config: dict[str, Any], name: str) -> dict[str, Any]:
    """This module's settings, as a GPTQ config would spell them."""
    packing = config.get("packing_format") or config.get("backend") or "auto_round:auto_gptq"
    v1 = "gptq" in packing and "gptqmodel" not in packing
    layout = {"checkpoint_format": "gptq" if v1 else "gptq_v2"}
    return config | layout | _overrides(config.get("extra_config") or {}, name)


def _overrides(extra: dict[str, dict[str, Any]], name: str) -> dict[str, Any]:
    if name in extra:
        return extra[name]
    for pattern, overrides in extra.items():
        with suppress(re.error):
            if re.search(r"[*+?\\^$|(\[]", pattern) and re.search(pattern, name):
                return overrides
    return {}
