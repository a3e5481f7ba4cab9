"""The whole server on GPUs, real or emulated. The emulator fails a step that a graph would get wrong."""

import sys

import pytest
import torch

from tests.e2e import accuracy
from tests.e2e.emulated import COMMAND, ENVIRONMENT
from tests.e2e.server import ranks_flag, serve
from tests.models import small

SMALL_STEPS = "--max-num-batched-tokens", 20, "--max-num-seqs", 2, "--cache-memory", "32MiB"


def check_against_transformers(model, *flags, length=37, command=COMMAND):
    prompt, oracle = accuracy.random_prompt(length), model.oracle()
    with serve(model.folder, *flags, command=command, env=ENVIRONMENT) as server:
        cold = accuracy.run(server, prompt, max_tokens=12)
        warm = accuracy.run(server, prompt + accuracy.random_prompt(5, seed=1), echo=False, max_tokens=12)
        assert "(sm_" in server.log()
        metrics = server.metrics()
    assert cold.cached == 0
    assert warm.cached >= len(prompt) - 1
    accuracy.check(cold, oracle, "cold")
    accuracy.check(warm, oracle, "cache hit")
    return metrics


@pytest.mark.slow
def test_the_official_gptq_layout_on_two_emulated_ranks(small_qwen):
    metrics = check_against_transformers(small_qwen, *ranks_flag(2), *SMALL_STEPS, "--lookup", 0)
    assert metrics["vllm:spec_decode_num_draft_tokens_total"] > 0  # from the MTP head


@pytest.mark.slow
def test_act_order_in_float16_without_graphs(tmp_path):
    """No header shows act-order, so its kernels are found only in the warm-up."""
    config = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True, "sym": False}
    model = small.quantized(tmp_path, "llama", "_proj", config)
    check_against_transformers(model, "--d", 0, *SMALL_STEPS, "--dtype", "half", "--disable-cuda-graph")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_the_official_gptq_layout_on_real_gpus(small_qwen):
    flags = ranks_flag(min(2, torch.cuda.device_count()))
    check_against_transformers(small_qwen, *flags, length=300, command=(sys.executable, "-m", "candelabra"))
