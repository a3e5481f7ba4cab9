"""One GGUF file, and the files of a split one."""

import struct
from functools import cached_property
from pathlib import Path

from candelabra.errors import CandelabraError
from candelabra.files import damaged
from candelabra.pretrained.gguf.excerpt import Excerpt, read_excerpt
from candelabra.pretrained.gguf.files import splits_of
from candelabra.pretrained.gguf.header import read_header
from candelabra.pretrained.gguf.keys import Keys
from candelabra.pretrained.sources.tensor_file import TensorFile
from candelabra.pretrained.tensor_info import TensorInfo

LONGEST_VECTOR = 1 << 16  # bytes


class GgufFile(TensorFile):
    @cached_property
    def excerpt(self) -> Excerpt | None:
        """Where this only stands in for a file that has not been downloaded."""
        return read_excerpt(self.data)

    @property
    def size(self) -> int:
        return self.excerpt.size if self.excerpt else super().size

    @cached_property
    def keys(self) -> Keys:
        return Keys(self.header.values, self.path)

    def bytes_of(self, name: str) -> memoryview:
        """A view of the tensor's blocks, row after row."""
        if self.excerpt and name in self.excerpt.tensors:
            return memoryview(self.excerpt.tensors[name])
        if self.excerpt:
            raise CandelabraError(f"{self.path} is only the header of a file on the hub: name its repository")
        start, stop = self.tensors[name].data_offsets
        return memoryview(self.data)[self.header_size + start : self.header_size + stop]

    def floats(self, name: str) -> list[float]:
        """The values of a short vector."""
        info = self.tensors[name]
        if info.dtype != "F32" or info.nbytes > LONGEST_VECTOR:
            raise damaged(self.path, f"{name} is no short vector of F32")
        return list(struct.unpack(f"<{info.nbytes // 4}f", self.bytes_of(name)))

    def _read_header(self) -> tuple[int, dict[str, TensorInfo]]:
        self.header = read_header(self.data, self.path, self.size)
        return self.header.size, dict(self.header.tensors)


def open_splits(path: Path) -> list[GgufFile]:
    """All the files that `path` is one of, in their order. The first has the key-values."""
    files = [GgufFile(path.with_name(name)) for name in splits_of(path.name)]
    for index, file in enumerate(files):
        keys = file.keys.under("split")
        number, count = keys.get("no", int, 0), keys.find("count", int) or 1  # a whole file may say 0
        if (number, count) != (index, len(files)):
            raise CandelabraError(
                f"{file.path} has `split.no` {number} and `split.count` {count}, unlike its name. "
                "Splits are found by their names, such as NAME-00001-of-00003.gguf"
            )
    if len(files) == 1:  # a tool that merges or quantizes splits may leave their old count of tensors
        return files
    names = [name for file in files for name in file.tensors]
    for file in files:
        if not file.keys.get("split.tensors.count", int, len(names)) == len(names) == len(set(names)):
            raise CandelabraError(
                f"{file.path} and the splits beside it are not parts of one file: download them all again"
            )
    return files
