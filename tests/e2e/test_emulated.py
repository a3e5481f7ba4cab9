"""The whole server on emulated GPUs. The emulator fails a recorded step that a graph would get wrong."""

import pytest

from tests.e2e import accuracy
from tests.e2e.emulated import COMMAND, ENVIRONMENT
from tests.e2e.server import ranks_flag, serve
from tests.models import small

SMALL_STEPS = "--max-num-batched-tokens", 20, "--max-num-seqs", 2, "--cache-memory", "32MiB"


def check_against_transformers(model, *flags):
    prompt, oracle = accuracy.random_prompt(37), model.oracle()
    with serve(model.folder, *SMALL_STEPS, *flags, command=COMMAND, env=ENVIRONMENT) as server:
        cold = accuracy.run(server, prompt, max_tokens=12)
        warm = accuracy.run(server, prompt + accuracy.random_prompt(5, seed=1), echo=False, max_tokens=12)
        assert "emulated sm_90" in server.log()
    assert cold.cached == 0
    assert warm.cached >= len(prompt) - 1
    accuracy.check(cold, oracle, "emulated, cold")
    accuracy.check(warm, oracle, "emulated, cache hit")


def test_the_official_gptq_layout_on_two_ranks(small_qwen):
    check_against_transformers(small_qwen, *ranks_flag(2))


@pytest.mark.slow
def test_act_order_in_float16_without_graphs(tmp_path):
    """No header shows act-order, so its kernels are found only in the warm-up."""
    config = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True, "sym": False}
    model = small.quantized(tmp_path, "llama", "_proj", config)
    check_against_transformers(model, *ranks_flag(1), "--dtype", "half", "--disable-cuda-graph")
