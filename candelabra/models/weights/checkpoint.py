"""The tensors of a safetensors checkpoint, by name. It notices those that are missing or never asked for."""

import hashlib
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from candelabra.comm.messages import Fingerprint
from candelabra.errors import CandelabraError
from candelabra.models.weights.tensor_file import Entry, TensorFile
from candelabra.models.weights.workers import for_each
from candelabra.weight_files import weight_files

THREADED = 1 << 16  # a copy of fewer bytes takes less time than handing over the GIL
PIECE = 1 << 20  # values that are compared at a time


class Checkpoint:
    """A tensor is a view of its mapped file, so a rank holds in memory only the slices that it copies."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = [TensorFile(path) for path in weight_files(folder)]
        self._homes = {name: file for file in self._files for name in file.entries}
        if len(self._homes) < sum(len(file.entries) for file in self._files):
            self._check_duplicates()
        self._unused = set(self._homes)
        self._reader = ThreadPoolExecutor(1)
        self.total = sum(len(file.data) for file in self._files)
        self.visited = 0  # bytes

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def entry(self, name: str) -> Entry:
        if name not in self._homes:
            raise CandelabraError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        return self._homes[name].entries[name]

    def use(self, name: str) -> Entry:
        entry = self.entry(name)
        if name in self._unused:
            self._unused.remove(name)
            self.visited += entry.data_offsets[1] - entry.data_offsets[0]
        return entry

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """The tensor, which must have this shape. None matches any length."""
        found = self.use(name).shape
        if len(found) != len(shape) or any(n not in (None, m) for n, m in zip(shape, found, strict=True)):
            wanted = ", ".join("any" if n is None else str(n) for n in shape)
            raise CandelabraError(f"{name} has the shape {list(found)}; config.json implies [{wanted}]")
        return self._homes[name].tensor(name)

    def are_equal(self, one: str, other: str) -> bool:
        equal = _equal(self._homes[one].tensor(one), self._homes[other].tensor(other))
        self.release()
        return equal

    def fingerprint(self) -> Fingerprint:
        """Ask once the weights are read: it fails if a file was written to meanwhile."""
        sample, times = hashlib.sha256(), hashlib.sha256()
        for file in self._files:
            file.require_unchanged()
            sample.update(file.sample())
            times.update(f"{file.modified} ".encode())
        self.release()
        return Fingerprint(sample.hexdigest(), socket.gethostname(), times.hexdigest())

    def gather(self, names: Sequence[str], view: Tensor) -> Tensor:
        """Read the same slice of each of these tensors, and nothing else of them.

        `view` is that slice of a tensor on `meta` that stands for their stack.
        """
        if view.dim() == 3 and view.stride(1) < view.stride(2):  # stored transposed: copy it as it lies
            return self.gather(names, view.mT).mT
        size = view.element_size()
        shape, strides = tuple(view.shape[1:]), [stride * size for stride in view.stride()[1:]]
        start = int(view.storage_offset()) * size
        stack = np.empty((len(names), *shape), f"i{size}")  # unlike torch, numpy asks for huge pages

        def copy(index: int) -> None:
            file = self._homes[names[index]]
            offset = file.offset(names[index]) + start
            stack[index] = np.ndarray(shape, stack.dtype, file.data, offset, strides)

        if stack[0].nbytes >= THREADED:
            for_each(copy, range(len(names)))
            self.release()
        else:
            for index in range(len(names)):
                copy(index)
        return torch.from_numpy(stack).view(view.dtype)

    def read_ahead(self, prefix: str, part: int, parts: int) -> None:
        for file in self._files:
            self._reader.submit(file.read_ahead, prefix, part, parts)

    def skip(self, *prefixes: str, suffixes: tuple[str, ...] = ()) -> None:
        """These tensors need not be asked for, though they may be."""
        for name in [name for name in self._unused if name.startswith(prefixes) or name.endswith(suffixes)]:
            self.use(name)

    def release(self) -> None:
        for file in self._files:
            file.release()

    def finish(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self.release()
        self.visited = self.total
        if unused := sorted(self._unused):
            more = f" and {len(unused) - 1} more" if unused[1:] else ""
            raise CandelabraError(
                f"the checkpoint holds the tensor {unused[0]}{more}, which its config.json has no place for"
            )

    def _check_duplicates(self) -> None:
        for file in self._files:
            for name in file.entries:
                home = self._homes[name]
                if home is not file and not _equal(file.tensor(name), home.tensor(name)):
                    raise CandelabraError(
                        f"{file.path} and {home.path.name} hold different values for {name}, so the folder "
                        "may be two models: remove the files that do not belong to the one that you want"
                    )


def _equal(one: Tensor, other: Tensor) -> bool:
    """Piece by piece, so that tensors which differ are not read to their end."""
    pieces = zip(one.flatten().split(PIECE), other.flatten().split(PIECE), strict=False)
    if one.dtype == other.dtype:
        return one.shape == other.shape and all(np.array_equal(_bytes(a), _bytes(b)) for a, b in pieces)
    return one.shape == other.shape and all(torch.equal(a.double(), b.double()) for a, b in pieces)


def _bytes(piece: Tensor) -> NDArray[np.uint8]:
    return piece.view(torch.uint8).numpy()
