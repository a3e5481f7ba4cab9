"""A JSON flag given one entry at a time, as vLLM takes it: `--flag.a.b 1` is `--flag '{"a": {"b": 1}}'`."""

import json
import re
from typing import Any

from candelabra.cli import values


def add_entry(root: dict[str, Any], path: str, text: str) -> None:
    """A path that ends in + adds the items of `text`, which has commas between them, to a list."""
    *parents, key = path.removesuffix("+").split(".")
    for parent in parents:
        if not isinstance(root.get(parent), dict):
            root[parent] = {}
        root = root[parent]
    _merge(root, {key: text.split(",") if path.endswith("+") else _typed(text)})


def _merge(old: dict[str, Any], new: dict[str, Any]) -> None:
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            _merge(old[key], value)
        elif isinstance(value, list) and isinstance(old.get(key), list):
            old[key] += value
        else:
            old[key] = value


def _typed(text: str) -> Any:
    """Python's words for the booleans count too. As text, "False" would be true to a template."""
    if re.fullmatch(values.SHORT_COUNT, text):
        return values.count(text)
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text
