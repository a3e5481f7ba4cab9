"""ggml's types whose fields are small floats."""

import numpy as np
import torch

from candelabra.models.weights.formats.base import Scheme
from candelabra.models.weights.formats.fp4 import NAN, from_exponents
from candelabra.models.weights.gguf.bit_fields import Array, flat, from_planes
from candelabra.models.weights.gguf.block_type import BlockType, Decoded, members
from candelabra.ops.weight import GROUP_UNIT


def mxfp4(blocks: Array) -> Decoded:
    scales, gain = from_exponents(torch.tensor(flat(blocks["e"]).reshape(blocks.shape)))
    return {
        "codes": from_planes(blocks["qs"], 4, 16),
        "scales": scales.view(torch.uint8).numpy(),
        "gain": gain.numpy(),
    }


def nvfp4(blocks: Array) -> Decoded:
    """ggml ignores a scale's sign, and reads NaN as zero."""
    scales = flat(blocks["d"]) & 0x7F
    return {"codes": from_planes(blocks["qs"], 4, 8), "scales": scales * (scales != NAN)}


def f8_e4m3(blocks: Array) -> Decoded:
    return {"codes": flat(blocks["qs"]), "scales": np.ones(len(blocks), np.float16)}


FLOAT_TYPES = {
    "MXFP4": BlockType(32, members(e=1, qs=16), mxfp4, Scheme("fp4", 32)),
    "NVFP4": BlockType(64, members(d=4, qs=32), nvfp4, Scheme("fp4", 16)),
    # It has no blocks in the file, but a shard is cut no finer than this.
    "F8_E4M3": BlockType(GROUP_UNIT, members(qs=GROUP_UNIT), f8_e4m3, Scheme("fp8")),
}
