"""Spell the modules in a quantization config as the tensors are spelled when they are loaded.

The two need not agree as they are saved: a tool lists the modules that it saw in memory, and transformers may
rename the tensors as it writes them.
"""

import re
from collections.abc import Callable
from typing import Any

from candelabra.pretrained.resolved import Json
from candelabra.pretrained.tensor_names import has_prefix, usual_name

# The entries that formats look a module up in. The first hold names, and the second have names for keys.
LISTS = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "targets"
MAPS = "dynamic", "extra_config", "quantized_layers"
# What may come before a name: the mark of a regular expression, and a wildcard.
LEAD = re.compile(r"(?:re:|[+-]:)?\^?(?P<wildcard>\.?\*)?")


def with_usual_names(config: Json, decoder: str) -> Json:
    """`decoder` is the prefix of the decoder's tensors. The config has passed `check_config`."""

    def respell(pattern: Any) -> Any:
        lead = LEAD.match(pattern) if isinstance(pattern, str) else None
        if not lead:
            return pattern
        name = pattern[lead.end() :]
        fits_any_prefix = lead["wildcard"] and not has_prefix(name)
        return pattern if fits_any_prefix else lead[0] + usual_name(name, decoder)

    renamed = dict(config)
    for entry, value in config.items():
        if entry == "block_name_to_quantize" and isinstance(value, str):
            renamed[entry] = ",".join(map(respell, value.split(",")))
        elif entry in (*LISTS, "block_name_to_quantize") and isinstance(value, list):
            renamed[entry] = list(map(respell, value))
        elif entry in MAPS and isinstance(value, dict):
            renamed[entry] = _with_keys(value, respell)
        elif entry == "config_groups" and isinstance(value, dict):
            renamed[entry] = {
                name: with_usual_names(group, decoder) if isinstance(group, dict) else group
                for name, group in value.items()
            }
    return renamed


def _with_keys(settings: Json, respell: Callable[[str], str]) -> Json:
    """Where a module is named in two ways, the entry that is spelled like its tensors counts."""
    renamed: Json = {}
    for name, value in settings.items():
        usual = respell(name)
        renamed.setdefault(usual, settings.get(usual, value))
    return renamed
