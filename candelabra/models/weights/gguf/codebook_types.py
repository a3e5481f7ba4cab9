"""ggml's IQ types. None has more than 16 values, so each becomes fields of 4 bits with a table of levels.

Below 4 bits, a block lists entries of a codebook, the "grid", each of which gives 4 or 8 weights. A field's
low three bits then say which of the grid's values it has, and the fourth is its sign.
"""

from functools import cache
from typing import Any

import numpy as np
from gguf import quants

from candelabra.models.weights.formats.base import Scheme
from candelabra.models.weights.gguf.bit_fields import Array, flat, split_words, widen
from candelabra.models.weights.gguf.block_type import BlockType, Decoded, members
from candelabra.models.weights.gguf.linear_types import q4_0

SIGN = 8  # in a field


def iq4_xs(blocks: Array) -> Decoded:
    low = widen(flat(blocks["scales_l"]), 4, 8).view("u1")
    high = widen(flat(blocks["scales_h"]), 2, 8).view("u1")
    return q4_0(blocks) | {"subscales": low + 16 * high - 32}


def iq3_s(blocks: Array) -> Decoded:
    entries = flat(blocks["qs"]) | widen(flat(blocks["qh"]), 1, 8).view("u1").astype("u2") << 8
    codes = _grid(quants.IQ3_S).take(entries).view("u4") | _signs(flat(blocks["signs"]))
    return _with_scales(codes, flat(blocks["d"]), _nibbles(blocks["scales"]))


def iq3_xxs(blocks: Array) -> Decoded:
    return _xxs(blocks, _grid(quants.IQ3_XXS).take(flat(blocks["qs"])), flat(blocks["signs"], "u4"))


def iq2_s(blocks: Array) -> Decoded:
    entries = flat(blocks["qs"]) | widen(flat(blocks["qh"]), 2, 8).view("u1").astype("u2") << 8
    codes = _grid(quants.IQ2_S).take(entries) | _signs(flat(blocks["signs"]))
    return _with_scales(codes, flat(blocks["d"]), _nibbles(blocks["scales"]))


def iq2_xs(blocks: Array) -> Decoded:
    words = flat(blocks["qs"], "u2")
    codes = _grid(quants.IQ2_XS).take(words & 511) | _even_signs().take(words >> 9)
    return _with_scales(codes, flat(blocks["d"]), _nibbles(blocks["scales"]))


def iq2_xxs(blocks: Array) -> Decoded:
    words = flat(blocks["qs"], "u4")
    return _xxs(blocks, _grid(quants.IQ2_XXS).take(flat(words[::2])), words[1::2])


def iq1_s(blocks: Array) -> Decoded:
    """A group's word has three more bits for each of its entries, three of its subscale, and the sign."""
    words = flat(blocks["qh"], "u2")
    codes = _iq1_codes(blocks, split_words(words, 3, 4), (words >> 15).repeat(4))
    return _with_scales(codes, flat(blocks["d"]), words >> 12 & 7)


def iq1_m(blocks: Array) -> Decoded:
    """Each of its four words of subscales has four bits of `d` on top."""
    nibbles, words = _nibbles(blocks["qh"]).astype("u2"), flat(blocks["scales"], "u2")
    scales = sum(words[index::4] >> 12 << 4 * index for index in range(4))
    codes = _iq1_codes(blocks, nibbles & 7, nibbles >> 3)
    return _with_scales(codes, np.asarray(scales), split_words(words, 3, 4))


def _iq1_codes(blocks: Array, high_bits: Array, signs: Array) -> Array:
    """IQ1's grid holds -1, 0 and 1. The sign is that of an eighth which is added to all of an entry."""
    codes: Array = _grid(quants.IQ1_S).take(flat(blocks["qs"]) | high_bits << 8)
    codes |= signs.astype("u4") * (SIGN * 0x11111111)
    return codes


def _xxs(blocks: Array, sizes: Array, words: Array) -> Decoded:
    """A group's word has seven signs for each 8 weights, and then its subscale."""
    codes = sizes.view("u4") | _even_signs().take(split_words(words, 7, 4))
    return _with_scales(codes, flat(blocks["d"]), words >> 28)


def _with_scales(codes: Array, scales: Array, steps: Array) -> Decoded:
    return {"codes": codes, "scales": scales, "subscales": 2 * steps.astype("u1") + 1}


def _nibbles(member: Array) -> Array:
    return widen(flat(member), 4, 8).view("u1")


def _signs(bits: Array) -> Array:  # uint8 -> uint32
    return SIGN * widen(bits, 1, 4)


@cache
def _even_signs() -> Array:  # -> [128] uint32
    """Seven signs are stored, and the eighth makes the count of negative weights even."""
    return _signs(np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8))


@cache
def _grid(quant: Any) -> Array:  # -> a word of fields for each entry
    quant.init_grid()
    fields = np.searchsorted(quant.grid_map, quant.grid.reshape(-1)).astype("u1")
    return flat(fields[::2] | fields[1::2] << 4, f"u{quant.grid_shape[1] // 2}")


def _scheme(group: int, unsigned: list[int], signed: list[int], gain: bool) -> Scheme:
    spare = [0] * (SIGN - len(unsigned))
    return Scheme("int4", group, block=256, levels=(*unsigned, *spare, *signed, *spare), gain=gain)


def _symmetric(quant: Any, group: int, gain: bool = True) -> Scheme:
    return _scheme(group, list(quant.grid_map), [-size for size in quant.grid_map], gain)


def _eighths(group: int) -> Scheme:
    values = [8 * int(value) for value in quants.IQ1_S.grid_map]
    return _scheme(group, [value + 1 for value in values], [value - 1 for value in values], gain=True)


IQ4 = Scheme("int4", 32, levels=quants.IQ4_NL.kvalues)
CODEBOOK_TYPES = {
    "IQ4_NL": BlockType(32, members(d=2, qs=16), q4_0, IQ4),
    "IQ4_XS": BlockType(256, members(d=2, scales_h=2, scales_l=4, qs=128), iq4_xs, IQ4._replace(block=256)),
    "IQ3_S": BlockType(
        256, members(d=2, qs=64, qh=8, signs=32, scales=4), iq3_s, _symmetric(quants.IQ3_S, 32, gain=False)
    ),
    "IQ3_XXS": BlockType(256, members(d=2, qs=64, signs=32), iq3_xxs, _symmetric(quants.IQ3_XXS, 32), 1 / 4),
    "IQ2_S": BlockType(
        256, members(d=2, qs=32, signs=32, qh=8, scales=8), iq2_s, _symmetric(quants.IQ2_S, 16), 1 / 8
    ),
    "IQ2_XS": BlockType(256, members(d=2, qs=64, scales=8), iq2_xs, _symmetric(quants.IQ2_XS, 16), 1 / 8),
    "IQ2_XXS": BlockType(256, members(d=2, qs=64), iq2_xxs, _symmetric(quants.IQ2_XXS, 32), 1 / 8),
    "IQ1_M": BlockType(256, members(qs=32, qh=16, scales=8), iq1_m, _eighths(16), 1 / 8),
    "IQ1_S": BlockType(256, members(d=2, qs=32, qh=16), iq1_s, _eighths(32), 1 / 8),
}
