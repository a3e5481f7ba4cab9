"""Read a checkpoint's small text files, however an editor saved them."""

import json
from pathlib import Path
from typing import Any

from candelabra.errors import CandelabraError

LFS_POINTER = "version https://git-lfs"


def read_text(path: Path) -> str:
    """The file's text, without a byte-order mark and with plain newlines."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CandelabraError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CandelabraError(f"{path} is not UTF-8 text") from None
    if text.startswith(LFS_POINTER):
        raise CandelabraError(f"{path} is a Git LFS pointer, not the file: run `git lfs pull` in its folder")
    return text


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise CandelabraError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CandelabraError(f"{path} should hold a JSON object")
    return value
