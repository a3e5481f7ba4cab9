"""One safetensors file, mapped.

The safetensors package does not say where a tensor lies, and takes 30 microseconds to hand one over. Reading
a hundred thousand tensors in batches needs their offsets.
"""

import mmap
import os
import warnings
from math import prod
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import torch
from torch import Tensor

from candelabra import system
from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError
from candelabra.files import refuse_lfs_pointer

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
LONGEST_HEADER = 100_000_000  # as the format has it
BLOCK = 2 << 20  # what the system reads at a fault, once it is asked for huge pages
SAMPLES, SAMPLE = 64, 256  # places in a file, and bytes at each


class Entry(msgspec.Struct, gc=False):
    # The defaults are for `__metadata__`, which sits among the tensors.
    dtype: str = ""
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


class TensorFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self.modified = os.fstat(file.fileno()).st_mtime_ns
        except FileNotFoundError:
            raise CandelabraError(f"the shard {path} is missing: finish the download") from None
        except OSError as error:
            raise CandelabraError(f"cannot read {path}: {error.strerror}") from None
        except ValueError:
            raise self._damaged("it is empty") from None
        system.prefer_huge_pages(self.data)
        refuse_lfs_pointer(path, self.data[:64])
        if self.data[:4] == b"GGUF":
            raise CandelabraError(f"{path} is a GGUF file, whatever its name; Candelabra reads safetensors")
        self.start = 8 + int.from_bytes(self.data[:8], "little")
        if self.start > min(len(self.data), LONGEST_HEADER):
            raise self._damaged("its header is cut short")
        try:
            header = msgspec.json.decode(self.data[8 : self.start], type=dict[str, Entry | None])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self._damaged(f"in its header, {error}") from None
        self.entries = {name: entry for name, entry in header.items() if entry and name != "__metadata__"}
        size = self.start + max((entry.data_offsets[1] for entry in self.entries.values()), default=0)
        if size > len(self.data):
            raise self._damaged(f"it has {len(self.data):,} of {size:,} bytes")

    def dtype(self, name: str) -> torch.dtype:
        kind = self.entries[name].dtype
        if kind not in DTYPES:
            raise CandelabraError(f"{name} holds {kind}, a type that is not supported")
        return DTYPES[kind]

    def offset(self, name: str) -> int:
        entry = self.entries[name]
        start, stop = entry.data_offsets
        if not 0 <= start < stop or stop - start != prod(entry.shape) * self.dtype(name).itemsize:
            raise self._damaged(f"the bytes of {name} do not fit its shape")
        return self.start + start

    def tensor(self, name: str) -> Tensor:
        """A view of the file, which must not be written to."""
        shape, dtype, offset = self.entries[name].shape, self.dtype(name), self.offset(name)
        with warnings.catch_warnings(action="ignore"):  # that torch has no read-only tensors
            return torch.frombuffer(self.data, dtype=dtype, count=prod(shape), offset=offset).view(shape)

    def sample(self) -> bytes:
        """The header, and a little from all over the file."""
        places = np.linspace(self.start, len(self.data), SAMPLES, endpoint=False).astype(int)
        return self.data[: self.start] + b"".join(self.data[at : at + SAMPLE] for at in places)

    def require_unchanged(self) -> None:
        if not self.path.exists() or self.path.stat().st_mtime_ns != self.modified:
            raise CandelabraError(f"{self.path} changed while it was being loaded: start again")

    def blocks(self, prefix: str) -> list[int]:
        """The blocks of the file in which the tensors under `prefix` lie."""
        found: set[int] = set()
        for name, entry in self.entries.items():
            if name.startswith(prefix):
                start, stop = (self.start + max(0, offset) for offset in entry.data_offsets)
                found.update(range(start // BLOCK, ceil_div(stop, BLOCK)))
        return sorted(found)

    def read_ahead(self, prefix: str, part: int, parts: int) -> None:
        """Bring one part of those blocks into the page cache. The GIL is free while the disk works."""
        own = np.array_split(np.array(self.blocks(prefix), int), parts)[part]
        np.frombuffer(self.data, np.uint8).take(own * BLOCK)

    def release(self) -> None:
        """The pages read so far stop counting as this process's memory. Views stay valid."""
        system.release_pages(self.data)

    def _damaged(self, cause: str) -> CandelabraError:
        return CandelabraError(f"{self.path} is truncated or damaged ({cause}): download it again")
