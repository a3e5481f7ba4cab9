"""ggml's types in which a weight is its field times a scale, less any minimum. Members have ggml's names."""

import numpy as np

from candelabra.models.weights.formats.base import Scheme
from candelabra.models.weights.gguf.bit_fields import Array, flat, from_planes, side_by_side, widen
from candelabra.models.weights.gguf.block_type import BlockType, Decoded, members

FP16_SIGN = 0x8000


def q4_0(blocks: Array) -> Decoded:
    return {"codes": from_planes(blocks["qs"], 4, 16), "scales": flat(blocks["d"])}


def q4_1(blocks: Array) -> Decoded:
    """Its `m` is added, where a minimum is subtracted."""
    return q4_0(blocks) | {"minimums": flat(blocks["m"], "u2") ^ FP16_SIGN}


def q5_0(blocks: Array) -> Decoded:
    return q4_0(blocks) | {"high_bits": flat(blocks["qh"])}


def q5_1(blocks: Array) -> Decoded:
    return q4_1(blocks) | {"high_bits": flat(blocks["qh"])}


def q8_0(blocks: Array) -> Decoded:
    return {"codes": flat(blocks["qs"]) ^ 0x80, "scales": flat(blocks["d"])}


def q2_k(blocks: Array) -> Decoded:
    factors = flat(blocks["scales"])
    return {
        "codes": widen(from_planes(blocks["qs"], 2, 32), 2, 4),
        "scales": flat(blocks["d"]),
        "minimums": flat(blocks["dmin"]),
        "subscales": factors & 15,
        "subminimums": factors >> 4,
    }


def q3_k(blocks: Array) -> Decoded:
    """A value is its three bits less 4, and a subscale its six bits less 32."""
    low = widen(from_planes(blocks["qs"], 2, 32), 2, 4).view("u4")
    high = widen(from_planes(blocks["hmask"], 1, 32), 1, 4)
    low_scales = widen(from_planes(blocks["scales_l"], 4, 8), 4, 8).view("u1")
    high_scales = widen(from_planes(blocks["scales_h"], 2, 4), 2, 8).view("u1")
    return {
        "codes": low + 4 * high + 0x44444444,
        "scales": flat(blocks["d"]),
        "subscales": low_scales + 16 * high_scales - 32,
    }


def q4_k(blocks: Array) -> Decoded:
    """Subscales and subminimums have six bits. The last four of each keep two in the first four's bytes."""
    nibbles = flat(blocks["nibbles"], "u4")

    def six_bits(first: Array, last: Array) -> Array:
        return side_by_side(first & 0x3F3F3F3F, last & 0x0F0F0F0F | first >> 2 & 0x30303030)

    return {
        "codes": from_planes(blocks["qs"], 4, 32),
        "scales": flat(blocks["d"]),
        "minimums": flat(blocks["dmin"]),
        "subscales": six_bits(flat(blocks["scales"], "u4"), nibbles),
        "subminimums": six_bits(flat(blocks["mins"], "u4"), nibbles >> 4),
    }


def q5_k(blocks: Array) -> Decoded:
    return q4_k(blocks) | {"high_bits": from_planes(blocks["qh"], 1, 32)}


def q6_k(blocks: Array) -> Decoded:
    return {
        "codes": from_planes(blocks["ql"], 4, 64),
        "high_bits": from_planes(blocks["qh"], 2, 32),
        "scales": flat(blocks["d"]),
        "subscales": flat(blocks["scales"]),
    }


def q1_0(blocks: Array) -> Decoded:
    """A bit stands for -1 or 1, which are the fields 7 and 9."""
    return {"codes": 2 * widen(flat(blocks["qs"]), 1, 4) + 0x77777777, "scales": flat(blocks["d"])}


def q2_0(blocks: Array) -> Decoded:
    return _from_minus_one(widen(flat(blocks["qs"]), 2, 4), blocks)


def tq2_0(blocks: Array) -> Decoded:
    return _from_minus_one(widen(from_planes(blocks["qs"], 2, 32), 2, 4), blocks)


def tq1_0(blocks: Array) -> Decoded:
    """A byte is a fraction of 256, whose first digits in base 3 belong to as many planes."""
    planes = []
    for member, digits in ("qs", 5), ("qs_rest", 5), ("qh", 4):
        fractions = flat(blocks[member]).reshape(blocks.size, -1)
        planes += [((fractions * 3**digit).astype("u2") * 3 >> 8).astype("u1") for digit in range(digits)]
    pairs = flat(np.concatenate(planes, -1), "u2")
    return _from_minus_one((pairs | pairs >> 4).astype("u1"), blocks)


def _from_minus_one(fields: Array, blocks: Array) -> Decoded:
    return {"codes": fields.view("u1") + 0x77, "scales": flat(blocks["d"])}


Q4_K_SCALES = {"d": 2, "dmin": 2, "scales": 4, "mins": 4, "nibbles": 4}
LINEAR_TYPES = {
    "Q4_0": BlockType(32, members(d=2, qs=16), q4_0, Scheme("int4", 32)),
    "Q4_1": BlockType(32, members(d=2, m=2, qs=16), q4_1, Scheme("int4", 32, minimums=True)),
    "Q5_0": BlockType(32, members(d=2, qh=4, qs=16), q5_0, Scheme("int5", 32)),
    "Q5_1": BlockType(32, members(d=2, m=2, qh=4, qs=16), q5_1, Scheme("int5", 32, minimums=True)),
    "Q8_0": BlockType(32, members(d=2, qs=32), q8_0, Scheme("int8", 32)),
    "Q2_K": BlockType(
        256, members(scales=16, qs=64, d=2, dmin=2), q2_k, Scheme("int4", 16, block=256, minimums=True)
    ),
    "Q3_K": BlockType(
        256, members(hmask=32, qs=64, scales_l=8, scales_h=4, d=2), q3_k, Scheme("int4", 16, block=256)
    ),
    "Q4_K": BlockType(
        256, members(**Q4_K_SCALES, qs=128), q4_k, Scheme("int4", 32, block=256, minimums=True)
    ),
    "Q5_K": BlockType(
        256, members(**Q4_K_SCALES, qh=32, qs=128), q5_k, Scheme("int5", 32, block=256, minimums=True)
    ),
    "Q6_K": BlockType(256, members(ql=128, qh=64, scales=16, d=2), q6_k, Scheme("int6", 16, block=256)),
    "Q1_0": BlockType(128, members(d=2, qs=16), q1_0, Scheme("int4", 128)),
    "Q2_0": BlockType(64, members(d=2, qs=16), q2_0, Scheme("int4", 64)),
    "TQ1_0": BlockType(256, members(qs=32, qs_rest=16, qh=4, d=2), tq1_0, Scheme("int4", 256)),
    "TQ2_0": BlockType(256, members(qs=64, d=2), tq2_0, Scheme("int4", 256)),
}
