"""Moving fields of 1, 2 and 4 bits about. Fields are "in order" if each byte's lowest comes first.

numpy is fast only in long runs over contiguous memory, so these work on whole words of flat arrays.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def flat(member: Array, dtype: str = "u1") -> Array:
    """One member of every block, side by side."""
    return np.ascontiguousarray(member).reshape(-1).view(dtype)


def from_planes(member: Array, bits: int, run: int) -> Array:  # -> as many uint8, in order
    """ggml puts `run` neighbours into the lowest fields of `run` bytes, the next ones above them, and so on.

    A word of 8 / bits bytes thus holds one byte's worth of each such plane. With the others masked out, one
    multiplication gathers a plane's fields in the word's top byte.
    """
    planes, piece = 8 // bits, f"V{run * bits // 8}"
    words = flat(member, f"u{planes}")
    top = 8 * (planes - 1)
    mask = sum((1 << bits) - 1 << 8 * byte for byte in range(planes))
    gather = sum(1 << top - (8 - bits) * byte for byte in range(planes))
    ordered, fields = np.empty((words.nbytes // run, planes), piece), np.empty_like(words)
    for plane in range(planes):
        np.bitwise_and(words, mask << bits * plane, out=fields)
        fields *= gather >> bits * plane
        fields >>= top
        ordered[:, plane] = fields.astype(np.uint8).view(piece)
    return flat(ordered)


def widen(fields: Array, bits: int, to: int) -> Array:  # uint8 -> a word for each of them
    """The same fields in order, `to` bits wide."""
    return _widened(bits, to).take(fields)


@cache
def _widened(bits: int, to: int) -> Array:  # -> [256]
    count, byte = 8 // bits, np.arange(256, dtype=np.uint64)
    fields = [(byte >> bits * index & (1 << bits) - 1) << to * index for index in range(count)]
    table: Array = np.bitwise_or.reduce(fields).astype(f"u{count * to // 8}")
    return table


def side_by_side(*columns: Array) -> Array:  # each [n] -> [n * len(columns)]
    return np.stack(columns, -1).reshape(-1)


def split_words(words: Array, bits: int, count: int) -> Array:  # [n] -> [n * count]
    """The lowest `count` fields of each word, whatever their width."""
    return side_by_side(*(words >> bits * index & (1 << bits) - 1 for index in range(count)))
