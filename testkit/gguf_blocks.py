"""Random blocks of each of ggml's types, and what the gguf package says that they mean."""

import gguf
import numpy as np
import torch

from candelabra.pretrained.gguf.types import TYPES

QUANTIZED = [name for name, kind in TYPES.items() if kind.block > 1] + ["F8_E4M3"]
# Where a block's fp16 numbers begin, if not only at its start.
HALVES = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    **dict.fromkeys(("Q3_K", "Q6_K", "TQ1_0", "TQ2_0"), (-2,)),
    **dict.fromkeys(("IQ1_M", "MXFP4", "NVFP4", "F8_E4M3"), ()),
    "Q2_K": (-4, -2),
}
ODD_SCALES = 0.0, -0.0, 6e-8, -3e-6, 65504.0, -1.0


def random_blocks(dtype, *shape, seed=0):
    """[..., bytes of a row] uint8. Scales have either sign, and the first are zero, subnormal or huge."""
    random, kind = np.random.default_rng(seed), TYPES[dtype]
    blocks = random.integers(0, 256, (np.prod(shape) // kind.block, kind.block_bytes), np.uint8)

    def scales():
        values = random.normal(0, 0.01, len(blocks))
        values[: len(ODD_SCALES)] = random.permutation(ODD_SCALES)[: len(values)]
        return values.astype(np.float16).view(np.uint16)

    for start in HALVES.get(dtype, (0,)):
        blocks[:, start:][:, :2] = scales()[:, None].view(np.uint8)
    if dtype == "IQ1_M":
        nibbles = scales()[:, None] >> np.arange(0, 16, 4) & 15
        blocks[:, -7::2] = blocks[:, -7::2] & 15 | nibbles << 4
    elif dtype == "MXFP4":
        blocks[:, 0] = 110 + blocks[:, 0] % 18
    elif dtype == "NVFP4":
        blocks[:, :4] &= 0x7F
    elif dtype == "F8_E4M3":
        blocks[blocks & 0x7F == 0x7F] = 0  # NaN
    return blocks.reshape(*shape[:-1], -1)


def dequantize(dtype, data):
    """[..., bytes of a row] uint8 -> [..., K] fp32. Three types are newer than the package's release."""
    if dtype == "F8_E4M3":
        return torch.tensor(data).view(torch.float8_e4m3fn).float()
    if dtype in ("Q1_0", "Q2_0"):
        blocks = data.reshape(-1, TYPES[dtype].block_bytes)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        values = 2 * bits - 1 if dtype == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
        return torch.tensor(values * blocks[:, :2].copy().view(np.float16)).view(*data.shape[:-1], -1)
    return torch.tensor(gguf.dequantize(data, gguf.GGMLQuantizationType[dtype]))
