"""Decodes some rows and blocks of a tensor, in chunks that stay in the cache, on several threads."""

import numpy as np
import torch
from torch import Tensor

from candelabra.models.weights.formats.base import empty_weight
from candelabra.models.weights.gguf.bit_fields import Array, flat
from candelabra.models.weights.gguf.block_type import BlockType
from candelabra.models.weights.gguf.codebook_types import CODEBOOK_TYPES
from candelabra.models.weights.gguf.float_types import FLOAT_TYPES
from candelabra.models.weights.gguf.linear_types import LINEAR_TYPES
from candelabra.models.weights.workers import for_each
from candelabra.ops.weight import Weight

BLOCK_TYPES = LINEAR_TYPES | CODEBOOK_TYPES | FLOAT_TYPES
CHUNK = 1 << 21  # weights. With fewer, threads would queue for the GIL between calls of numpy


def decode(block_type: BlockType, data: Array, rows: Array, blocks: Array) -> Weight:
    """These `blocks` [B], which ascend, of the `rows` [N] or [E, N] of data [all rows, bytes] uint8."""
    size, columns = block_type.members.itemsize, len(blocks) * block_type.width
    weight = empty_weight(block_type.scheme, (*rows.shape, columns), torch.device("meta")).map(_allocate)
    if weight.gain is not None:
        weight.gain.fill_(block_type.gain)
    outputs = {name: _bytes(tensor).reshape(rows.size, -1) for name, tensor in weight.tensors().items()}
    data, blocks = data[:, blocks[0] * size : (blocks[-1] + 1) * size], blocks - blocks[0]
    rows, step = rows.reshape(-1), max(1, CHUNK // columns)

    def decode_chunk(start: int) -> None:
        chunk = data[rows[start : start + step]].view(f"V{size}")
        if len(blocks) < chunk.shape[1]:
            chunk = chunk.take(blocks, 1)
        for name, values in block_type.decode(chunk.view(block_type.members)).items():
            outputs[name][start : start + step] = flat(values).reshape(len(chunk), -1)

    for_each(decode_chunk, range(0, len(rows), step))
    return weight


def _allocate(like: Tensor) -> Tensor:
    """Unlike torch, numpy asks for huge pages."""
    return torch.from_numpy(np.empty(like.nbytes, np.uint8)).view(like.dtype).view(like.shape)


def _bytes(tensor: Tensor) -> Array:
    return tensor.view(torch.uint8).numpy()
