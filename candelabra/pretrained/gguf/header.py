"""The header of a GGUF file: typed key-values, then a list of tensors.

Every process reads it at every start, and nearly all of it is the vocabulary. So arrays are only stepped over
until they are asked for. (`gguf.GGUFReader` makes an array of each token, which takes it many seconds.)
"""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from mmap import mmap
from pathlib import Path
from typing import Any, NamedTuple

from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError
from candelabra.files import damaged, refuse_pointer
from candelabra.pretrained.gguf.types import RETIRED, TYPE_NAMES, TYPES
from candelabra.pretrained.tensor_info import TensorInfo

MAGIC = b"GGUF"
OLDER_MAGICS = b"lmgg", b"fmgg", b"tjgg"  # of the formats that came before
VERSIONS = 2, 3  # the third only adds big-endian files
# The types of values, by their ids. The numbers are given with their codes in `struct`.
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
LENGTH = struct.Struct("<Q")
# Far above any model's, and low enough that a damaged count cannot keep us busy.
LONGEST_HEADER, LONGEST_ARRAY, MOST_ENTRIES, LONGEST_NAME = 1 << 28, 1 << 22, 1 << 17, 1 << 16
MOST_DIMENSIONS = 4


class ShortPrefix(CandelabraError):
    """The header goes on beyond the bytes that were given. `needed` is the least that may be enough."""

    def __init__(self, name: str | Path, needed: int) -> None:
        super().__init__(f"the header of {name} has {needed:,} bytes or more, and fewer were read")
        self.needed = needed


class Array(NamedTuple):
    """An array as it lies in the header."""

    kind: int
    length: int
    data: memoryview

    def decode(self) -> list[Any]:
        if self.kind != STRING:
            return list(struct.unpack(f"<{self.length}{NUMBERS[self.kind]}", self.data))
        data, strings, stop = bytes(self.data), [], 0
        for _ in range(self.length):
            start = stop + LENGTH.size
            stop = start + LENGTH.unpack_from(data, stop)[0]
            strings.append(data[start:stop].decode(errors="replace"))
        return strings


class Values(Mapping[str, Any]):
    """A header's key-values. An array is decoded into a list each time that it is asked for."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self._stored = stored

    def __getitem__(self, key: str) -> Any:
        value = self._stored[key]
        return value.decode() if isinstance(value, Array) else value

    def __contains__(self, key: object) -> bool:
        return key in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


@dataclass(frozen=True)
class Header:
    values: Values
    tensors: dict[str, TensorInfo]
    size: int  # with its padding: the tensors' offsets count from here


def read_header(data: bytes | mmap, name: str | Path, size: int) -> Header:
    """`data` is the file, or its beginning; `size` is the whole file's. `name` is for errors."""
    return _Reader(data, name, size).header()


class _Reader:
    def __init__(self, data: bytes | mmap, name: str | Path, size: int) -> None:
        self.data, self.name, self.size = data, name, size
        self.at = 0

    def header(self) -> Header:
        self._check_format()
        tensor_count, key_count = self._count("tensors", MOST_ENTRIES), self._count("keys", MOST_ENTRIES)
        stored: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._new_name(stored)
            stored[key] = self._value(key)
        tensors: dict[str, TensorInfo] = {}
        for _ in range(tensor_count):
            name = self._new_name(tensors)
            tensors[name] = self._tensor(name)
        alignment = stored.get("general.alignment", 32)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise self._damaged("`general.alignment` is no power of two")
        size = ceil_div(self.at, alignment) * alignment if tensors else self.at
        self._check_places(tensors, size, alignment)
        return Header(Values(stored), tensors, size)

    def _check_format(self) -> None:
        refuse_pointer(Path(self.name), self.data[:64])
        magic = self._take(len(MAGIC))
        if magic in OLDER_MAGICS:
            raise CandelabraError(f"{self.name} is in the GGML format that came before GGUF: use a newer one")
        if magic != MAGIC:
            raise CandelabraError(f"{self.name} is not a GGUF file: it begins with {self.data[:16]!r}")
        version = self._take(4)
        if int.from_bytes(version, "big") in VERSIONS:
            raise CandelabraError(f"{self.name} is a big-endian GGUF file: use a little-endian one")
        if (number := int.from_bytes(version, "little")) not in VERSIONS:
            raise CandelabraError(f"{self.name} has GGUF version {number}; versions 2 and 3 are supported")

    def _value(self, key: str) -> Any:
        kind = self._number("I")
        if kind in NUMBERS:
            return self._number(NUMBERS[kind])
        if kind == STRING:
            return self._take(self._count(f"bytes in `{key}`", LONGEST_HEADER)).decode(errors="replace")
        if kind != ARRAY or (kind := self._number("I")) not in (*NUMBERS, STRING):
            raise self._damaged(f"`{key}` holds values of the unknown type {kind}")
        length, start = self._count(f"values in `{key}`", LONGEST_ARRAY), self.at
        self._advance(self._after_strings(length) if kind == STRING else start + length * _width(kind))
        return Array(kind, length, memoryview(self.data)[start : self.at])

    def _after_strings(self, count: int) -> int:
        """Where they end, or else a place beyond the data."""
        data, at, unpack = self.data, self.at, LENGTH.unpack_from
        try:
            for _ in range(count):
                at += 8 + unpack(data, at)[0]
        except (struct.error, OverflowError):
            return at + LENGTH.size
        return at

    def _tensor(self, name: str) -> TensorInfo:
        dimensions = self._number("I")
        if not 1 <= dimensions <= MOST_DIMENSIONS:
            raise self._damaged(f"{name} has {dimensions:,} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(dimensions)]))
        type_id, start = self._number("I"), self._number("Q")
        if type_id not in TYPE_NAMES:
            known_as = f" ({RETIRED[type_id]})" if type_id in RETIRED else ""
            raise CandelabraError(
                f"{self.name}: {name} has the ggml type {type_id}{known_as}, which is not supported. "
                "Use another quant: this one is retired, very new, or from a fork of llama.cpp"
            )
        dtype = TYPE_NAMES[type_id]
        _, block, block_bytes = TYPES[dtype]
        if 0 in shape or shape[-1] % block:
            raise self._damaged(f"{name} has the shape {list(shape)}, which {dtype} cannot have")
        return TensorInfo(dtype, shape, (start, start + prod(shape) // block * block_bytes))

    def _check_places(self, tensors: dict[str, TensorInfo], header_size: int, alignment: int) -> None:
        places = sorted((*info.data_offsets, name) for name, info in tensors.items())
        for start, _, name in places:
            if start % alignment:
                raise self._damaged(f"{name} does not begin at a multiple of {alignment} bytes")
        for (_, stop, name), (start, _, following) in pairwise(places):
            if stop > start:
                raise self._damaged(f"{name} and {following} overlap")
        if places and (end := header_size + places[-1][1]) > self.size:
            raise self._damaged(f"it has {self.size:,} of {end:,} bytes")

    def _new_name(self, taken: Mapping[str, Any]) -> str:
        name = self._take(self._count("bytes in a name", LONGEST_NAME)).decode(errors="replace")
        if not name or not name.isprintable():
            raise self._damaged(f"its header holds the name {name[:40]!r}")
        if name in taken:
            raise self._damaged(f"its header names {name} twice")
        return name

    def _count(self, what: str, most: int) -> int:
        count: int = self._number("Q")
        if count > most:
            raise self._damaged(f"its header counts {count:,} {what}")
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _take(self, length: int) -> bytes:
        self._advance(self.at + length)
        return self.data[self.at - length : self.at]

    def _advance(self, to: int) -> None:
        if to > min(self.size, LONGEST_HEADER):
            raise self._damaged("its header is cut short")
        if to > len(self.data):
            raise ShortPrefix(self.name, to)
        self.at = to

    def _damaged(self, cause: str) -> CandelabraError:
        return damaged(self.name, cause)


def _width(kind: int) -> int:
    return struct.calcsize(f"<{NUMBERS[kind]}")
