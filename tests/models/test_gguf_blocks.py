"""Each of ggml's types against the gguf package, whole and in shards."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from candelabra.errors import CandelabraError
from candelabra.models.weights.gguf import decoding
from candelabra.models.weights.gguf.decoding import BLOCK_TYPES, decode
from candelabra.models.weights.stored import Stored
from candelabra.pretrained.gguf.types import TYPES
from testkit.gguf_blocks import QUANTIZED, dequantize, random_blocks

COLUMNS = 1024


def decoded(dtype, data, rows=None, blocks=None):
    block_type = BLOCK_TYPES[dtype]
    rows = range(len(data)) if rows is None else rows
    blocks = range(data.shape[1] // block_type.members.itemsize) if blocks is None else blocks
    return decode(block_type, data, np.array(rows), np.array(blocks))


def heads(order, dim):
    return (torch.tensor(order)[:, None] * dim + torch.arange(dim)).flatten()


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_a_type_is_decoded_exactly(dtype, monkeypatch):
    monkeypatch.setattr(decoding, "CHUNK", 50 * COLUMNS)  # the last chunk is short
    data = random_blocks(dtype, 128, COLUMNS)  # enough to meet every entry of a grid
    assert torch.equal(decoded(dtype, data).dequantize(), dequantize(dtype, data))


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_some_rows_and_blocks_of_a_stack_are_decoded_alone(dtype):
    data, rows, blocks = random_blocks(dtype, 8, COLUMNS), [[2, 0, 3], [6, 4, 7]], [1, 3]
    wanted = dequantize(dtype, data)[torch.tensor(rows)][..., heads(blocks, BLOCK_TYPES[dtype].width)]
    assert torch.equal(decoded(dtype, data, rows, blocks).dequantize(), wanted)


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_shards_may_cut_blocks_and_reorder_heads(dtype):
    data = random_blocks(dtype, 2, 3, COLUMNS)
    weight, values = decoded(dtype, data.reshape(6, -1), [[0, 1, 2], [3, 4, 5]]), dequantize(dtype, data)
    spans = [slice(*ends) for ends in [(256, 768), (384, 1024), (0, 96), (48, 112), (208, 560)]]
    for index in *spans, heads([0, 2, 4, 1, 3, 5], 128), heads([9, 3, 4, 40], 16):
        shard = Stored(weight, weight.block).columns(index)
        assert torch.equal(shard.dequantize(), values[..., index])
        assert shard.perm is None and shard.block % shard.group == 0
        assert shard.subscales is None or shard.group in (16, 32)


def test_a_cut_that_no_kernel_takes_is_refused():
    weight = replace(decoded("Q4_K", random_blocks("Q4_K", 2, 256)), name="o_proj")
    with pytest.raises(CandelabraError, match=r"o_proj .* multiples of 16 columns"):
        Stored(weight, weight.block).columns(slice(24, 48))


@pytest.mark.parametrize(
    "dtype", [name for name in QUANTIZED if 2 * TYPES[name].block_bytes >= TYPES[name].block]
)
def test_four_bits_and_more_take_little_more_than_on_disk(dtype):
    data = random_blocks(dtype, 4, COLUMNS)
    weight = decoded(dtype, data)
    in_half_blocks = Stored(weight, weight.block).columns(heads([0, 4, 1, 5, 2, 6, 3, 7], 128))
    assert weight.nbytes <= in_half_blocks.nbytes <= 1.1 * data.nbytes
