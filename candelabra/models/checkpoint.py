"""The tensors of a safetensors checkpoint, by name. It notices those that are missing or never asked for."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from candelabra.errors import CandelabraError
from candelabra.files import LFS_POINTER, read_json


class Checkpoint:
    """A tensor is a view of its mapped file, so a rank reads from disk only the slices that it copies."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: dict[Path, Any] = {}
        paths = _weight_files(folder)
        self._paths = {name: path for path in paths for name in self._file(path).offset_keys()}
        self._unused = set(self._paths)
        self.total = sum(path.stat().st_size for path in paths)
        self.visited = 0  # bytes

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """The tensor, which must have this shape. None matches any length."""
        if name not in self._paths:
            raise CandelabraError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        tensor = self._take(name)
        if tensor.dim() != len(shape) or any(
            n not in (None, m) for n, m in zip(shape, tensor.shape, strict=True)
        ):
            wanted = ", ".join("any" if n is None else str(n) for n in shape)
            raise CandelabraError(
                f"{name} has the shape {list(tensor.shape)}; config.json implies [{wanted}]"
            )
        return tensor

    def skip(self, *prefixes: str) -> None:
        for name in [name for name in self._unused if name.startswith(prefixes)]:
            self._take(name)

    def release(self) -> None:
        """Unmap the files, so that the pages read so far stop counting as this process's memory."""
        self._open.clear()

    def finish(self) -> None:
        self.release()
        self.visited = self.total
        unused = sorted(name for name in self._unused if not name.endswith("rotary_emb.inv_freq"))
        if unused:
            more = f" and {len(unused) - 1} more" if unused[1:] else ""
            raise CandelabraError(
                f"the checkpoint holds the tensor {unused[0]}{more}, which its config.json has no place for"
            )

    def _take(self, name: str) -> Tensor:
        tensor: Tensor = self._file(self._paths[name]).get_tensor(name)
        if name in self._unused:
            self._unused.remove(name)
            self.visited += tensor.nbytes
        return tensor

    def _file(self, path: Path) -> Any:
        if path not in self._open:
            try:
                self._open[path] = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise CandelabraError(_why_unreadable(path, error)) from None
        return self._open[path]


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        files = read_json(index).get("weight_map")
        if not isinstance(files, dict) or not files:
            raise CandelabraError(f"{index} has no `weight_map`")
        return [folder / name for name in sorted(set(map(str, files.values())))]
    single = folder / "model.safetensors"
    paths = [single] if single.exists() else sorted(folder.glob("*.safetensors"))
    if not paths:
        others = [path.name for kind in ("gguf", "bin", "pth") for path in folder.glob(f"*.{kind}")]
        hint = f"; {others[0]} is in a format that Candelabra does not read" if others else ""
        raise CandelabraError(f"{folder} holds no .safetensors file{hint}")
    return paths


def _why_unreadable(path: Path, error: Exception) -> str:
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    except FileNotFoundError:
        return f"the shard {path} is missing: finish the download"
    except OSError as cause:
        return f"cannot read {path}: {cause.strerror}"
    if start == LFS_POINTER.encode():
        return f"{path} is a Git LFS pointer, not the file: run `git lfs pull` in its folder"
    return f"{path} is truncated or damaged ({error}): download it again"
