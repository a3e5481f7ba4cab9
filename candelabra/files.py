"""Read small files however an editor saved them."""

import json
import os
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from pathlib import Path
from typing import Any

from candelabra.errors import CandelabraError

LFS_POINTER = b"version https://git-lfs"


def cache_folder() -> Path:
    base = (
        os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    )
    return Path(base) / "candelabra"


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CandelabraError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), path)


def decode_text(data: bytes, path: Path) -> str:
    """A file's text, without a byte-order mark and with plain newlines."""
    try:
        # Windows PowerShell writes UTF-16.
        text = data.decode("utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        raise CandelabraError(f"{path} is not UTF-8 text") from None
    refuse_lfs_pointer(path, data)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(LFS_POINTER):
        raise CandelabraError(f"{path} is a Git LFS pointer, not the file: run `git lfs pull` in its folder")


def read_json(path: Path) -> dict[str, Any]:
    return decode_json(read_bytes(path), path)


def decode_json(data: bytes, path: Path) -> dict[str, Any]:
    try:
        value = json.loads(decode_text(data, path))
    except (ValueError, RecursionError) as error:  # also a number too long, or nesting too deep
        raise CandelabraError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CandelabraError(f"{path} should hold a JSON object")
    return value
