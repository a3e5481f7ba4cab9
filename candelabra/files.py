"""Find a checkpoint's files, and read the small ones however an editor saved them."""

import json
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from pathlib import Path
from typing import Any

from candelabra.errors import CandelabraError

LFS_POINTER = b"version https://git-lfs"
INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
LONGEST_NAME = 255 - len(".aria2")  # bytes
UNFINISHED = ("*.incomplete", "*.part", "*.crdownload", "*.aria2", ".cache/huggingface/download/*.incomplete")


def read_text(path: Path) -> str:
    """The file's text, without a byte-order mark and with plain newlines."""
    try:
        data = path.read_bytes()
        # Windows PowerShell writes UTF-16.
        text = data.decode("utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise CandelabraError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CandelabraError(f"{path} is not UTF-8 text") from None
    refuse_lfs_pointer(path, data)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(LFS_POINTER):
        raise CandelabraError(f"{path} is a Git LFS pointer, not the file: run `git lfs pull` in its folder")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:  # also a number too long, or nesting too deep
        raise CandelabraError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CandelabraError(f"{path} should hold a JSON object")
    return value


def read_image_settings(folder: Path) -> tuple[dict[str, Any], Path]:
    """The image processor's, and their file. transformers 5 nests them in the processor's."""
    path = folder / "processor_config.json"
    if path.exists() and isinstance(nested := read_json(path).get("image_processor"), dict):
        return nested, path
    path = folder / "preprocessor_config.json"
    return read_json(path) if path.exists() else {}, path


def indexed_files(folder: Path) -> list[str] | None:
    """The shards that the folder's index names, if it has one."""
    if not (folder / INDEX).exists():
        return None
    homes = read_json(folder / INDEX).get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise CandelabraError(f"{folder / INDEX} has no `weight_map`")
    names = sorted(set(map(str, homes.values())))
    for name in names:
        if not name.isprintable() or len(name.encode()) > LONGEST_NAME:
            raise CandelabraError(f"{folder / INDEX} names a file that cannot exist: {name[:80]!r}")
    return names


def weight_files(folder: Path) -> list[Path]:
    names, single = indexed_files(folder), folder / SINGLE
    # Tools that requantize a model into one file often copy the old index along.
    if single.exists() and not any((folder / name).exists() for name in names or []):
        return [single]
    # macOS leaves a `._` file beside each file that it copies to a foreign disk.
    paths = [folder / name for name in names] if names else sorted(folder.glob("[!.]*.safetensors"))
    if not paths:
        raise CandelabraError(f"{folder} holds no .safetensors file{explain_absence(folder)}")
    for path in paths:
        # aria2 gives a file its name and its whole length before it has the contents.
        if path.with_name(f"{path.name}.aria2").exists():
            raise CandelabraError(f"{path} is still being downloaded by aria2: finish the download")
    return paths


def explain_absence(folder: Path) -> str:
    """What the folder holds in place of a checkpoint, as the end of a message."""
    for pattern in UNFINISHED:
        for path in folder.glob(pattern):
            return f"; {path.name} shows that its download is unfinished"
    return other_format([path.name for path in folder.iterdir()])


def other_format(names: list[str]) -> str:
    for ending, kind in (".gguf", "GGUF"), (".bin", "pickle"), (".pth", "pickle"):
        for name in sorted(names):
            if name.lower().endswith(ending):
                return f"; {name} is a {kind} file, and Candelabra reads only safetensors"
    return ""
