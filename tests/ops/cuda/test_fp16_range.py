"""A card before sm_80 computes in fp16, whose range is far smaller than a bf16 checkpoint's."""

import pytest
import torch

from candelabra.errors import CandelabraError
from candelabra.ops.cuda.backend import CudaOps
from candelabra.ops.weight import Weight
from testkit.emulator import Emulator
from testkit.server import emulated
from testkit.server.local_rank import load_model
from testkit.server.process import HTTP, serve
from testkit.small_models import small

SMALL = "--max-num-batched-tokens", 64, "--max-num-seqs", 2, "--cache-memory", "32MiB"
FLAGS = "--d", 0, "--dtype", "float16", "--disable-self-check", "--disable-cuda-graph", "--lookup", 0, *SMALL
EMULATED = {"command": emulated.COMMAND, "env": emulated.ENVIRONMENT}


@pytest.mark.parametrize("shape", [(16, 64), (3, 16, 64)], ids=["matrix", "experts"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_weight_that_fp16_cannot_hold_is_refused(shape, dtype, sign):
    def pack(arch, value):
        codes = torch.zeros(shape, dtype=dtype)
        codes.view(-1)[-1] = sign * value
        [packed] = CudaOps(Emulator(arch, 4)).pack(
            [Weight("plain", torch.zeros_like(codes)), Weight("plain", codes)]
        )
        return sign * packed.codes.view(-1)[-1].item()

    assert (pack(75, 65280), pack(80, 65536)) == (65280, 65536)
    with pytest.raises(CandelabraError, match=r"6\.55e\+04.* fp16.*--dtype bfloat16"):
        pack(75, 65536)


@pytest.mark.parametrize("part", ["embed_tokens", "experts", "visual.blocks.0.attn.qkv"])
def test_the_refusal_names_the_matrix(tmp_path, part):
    def plant(tensors):
        name = min(name for name, tensor in tensors.items() if part in name and tensor.dim() > 1)
        tensors[name].view(-1)[0] = 1e6

    small.edit_tensors(small.plain(tmp_path, "qwen3_5_moe" if part == "experts" else "qwen3_5").folder, plant)
    with pytest.raises(CandelabraError, match=rf"model\..*{part}.* has a weight of size"):
        load_model(tmp_path, CudaOps(Emulator(75, 4)), has_vision=True)


@pytest.mark.slow
def test_an_overflow_names_fp16_and_leaves_the_cache(tmp_path):
    """Only the token 99 has a value in the first channel, which the first norm then blows up."""

    def plant(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][99, 0] = 100
        tensors["model.layers.0.input_layernorm.weight"][0] = 50_000

    small.edit_tensors(small.plain(tmp_path, "llama").folder, plant)
    with serve(tmp_path, *FLAGS, **EMULATED) as server:
        good = [70] * 32 + [71] * 8
        server.complete(good, max_tokens=1)
        failure = HTTP.post(f"{server.url}/v1/completions", json={"prompt": [70] * 32 + [72, 73, 99]})
        assert failure.status_code == 500
        assert "fp16" in failure.text and "--dtype bfloat16" in failure.text
        server.wait_for_log("the most that fp16 holds.*--dtype bfloat16", seconds=30)
        for prompt, cached in (good, 39), ([70] * 32 + [72, 73, 74], 32):
            assert (
                server.complete(prompt, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]
                == cached
            )


@pytest.mark.slow
def test_such_a_weight_ends_the_start(tmp_path):
    name = "model.layers.1.self_attn.k_proj"
    small.edit_tensors(
        small.plain(tmp_path, "llama").folder, lambda tensors: tensors[f"{name}.weight"][3].fill_(1e6)
    )
    with serve(tmp_path, *FLAGS, ready=False, **EMULATED) as server:
        assert server.process.wait(600) == 1
        assert f"{name} has a weight of size 9.99e+05, but this GPU computes in fp16" in server.log()
