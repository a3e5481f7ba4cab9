"""Flags in a YAML file, as vLLM's --config reads them. No message repeats a value: it may be an API key."""

import os
from pathlib import Path
from typing import Any

import yaml

from candelabra.errors import CandelabraError
from candelabra.files import read_text


def read_entries(name: str) -> dict[str, Any]:
    """Each flag, with its hyphens, and its value."""
    path = Path(os.path.expanduser(name))
    try:
        entries = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # ValueError: a date that does not exist
        mark = getattr(error, "problem_mark", None)
        raise CandelabraError(
            f"{path} is not valid YAML" + (f", at line {mark.line + 1}" if mark else "")
        ) from None
    if not isinstance(entries, dict | None):
        raise CandelabraError(f"{path} should hold a flag on each line, such as `port: 8000`")
    return {f"--{str(key).lstrip('-')}": value for key, value in (entries or {}).items()}
