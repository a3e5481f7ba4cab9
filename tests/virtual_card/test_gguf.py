"""A GGUF file of mixed types, packed by a CUDA build of torch."""

import re

import gguf
import numpy as np

from candelabra.pretrained.gguf.types import TYPES
from testkit import gguf_blocks
from testkit.server import accuracy
from testkit.small_models import small
from testkit.small_models.gguf_oracle import put_dequantized
from testkit.small_models.gguf_sources import CHANGES
from testkit.small_models.gguf_writer import write_gguf
from testkit.virtual_card import Cards
from tests.virtual_card.harness import SMALL_STEPS, serve

MIX = {"attn_v|down|^output": "Q6_K", "up_exps": "Q5_K", "attn_output": "IQ4_XS", "": "Q4_K"}
SIZES = {"hidden_size": 256, "moe_intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}


def encode(name, values):
    """The gguf package cannot quantize to these types, so this gives random blocks as large as the values."""
    dtype = next(dtype for pattern, dtype in MIX.items() if re.search(pattern, name))
    data = gguf_blocks.random_blocks(dtype, *values.shape, seed=len(name))
    halves = data.reshape(-1, TYPES[dtype].block_bytes).view(np.float16)
    scales = [start // 2 for start in gguf_blocks.HALVES.get(dtype, (0,))]
    halves[:, scales] = np.random.default_rng(0).choice([-1, 1], (len(halves), 1))
    halves[:, scales] *= values.std() / float(gguf_blocks.dequantize(dtype, data).std())
    return gguf.GGMLQuantizationType[dtype], data


def test_k_quants_pass_the_self_check_and_give_the_reply_of_transformers(tmp_path):
    model = small.plain(tmp_path / "small", "qwen3_moe", **CHANGES["qwen3_moe"], **SIZES)
    plain = write_gguf(model.folder, tmp_path / "small-BF16.gguf")
    path = write_gguf(model.folder, tmp_path / "small-Q4_K_M.gguf", encode=encode)
    oracle = model.oracle()
    put_dequantized([tensor.data for tensor in oracle.parameters()], plain, path)
    with serve(Cards(values=True), path, *SMALL_STEPS, "--lookup", 0) as server:
        accuracy.check(accuracy.run(server, accuracy.random_prompt(40), max_tokens=8), oracle, "reply")
        assert "self-check passed" in server.log()
        assert "self-check on" not in server.log()  # no path was given up
        assert server.refusals() == []
