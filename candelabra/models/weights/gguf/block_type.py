"""What is known of one of ggml's types."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from candelabra.models.weights.formats.base import Scheme
from candelabra.models.weights.gguf.bit_fields import Array

# The bytes of a `Weight`'s tensors, by their names there. Rows follow each other; the shape does not matter.
Decoded = dict[str, Array]


class BlockType(NamedTuple):
    """A row is a run of blocks, each of which holds `width` weights and all that it takes to decode them."""

    width: int
    members: np.dtype  # of a block
    decode: Callable[[Array], Decoded]  # from blocks [rows, blocks in a row]
    scheme: Scheme  # of the result
    gain: float = 1.0  # of every row, unless `decode` gives it


def members(**sizes: int) -> np.dtype:
    """A block's members in order, with the bytes of each."""
    return np.dtype([(name, f"V{size}") for name, size in sizes.items()])
