"""Optional paths on the real torch and CuPy, through the real command."""

import re
from textwrap import dedent

import pytest

from testkit.server import accuracy
from testkit.small_models import small
from testkit.virtual_card import LOG_MARK, PYTHON, Cards
from tests.ops.cuda.planted import Fault
from tests.virtual_card.harness import COMMAND, LIMITS, run, serve, torch_cuda
from tests.virtual_card.test_self_check import package_with


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small.plain(tmp_path_factory.mktemp("moe"), "qwen3_moe", num_hidden_layers=1, mlp_only_layers=[])


def test_check_run_tries_each_path_on_two_ranks_and_prints_its_gain(model, tmp_path):
    flags = "--w", model.folder, "--d", "0,1", "--output", tmp_path / "report", "--part", "tuning", *LIMITS
    cards = Cards(archs=(90, 90), values=True)
    result = run(cards, *COMMAND, "check", "--run", *flags, XDG_CACHE_HOME=tmp_path)
    report = (tmp_path / "report").read_text()
    assert result.returncode == 0, report
    assert len(re.findall(r"tuning +timed +.*: (?:taken|no faster), gain: [-+]\d", result.stdout)) == 9
    assert "overlapped launches" in result.stdout
    assert "virtual card:" not in report


def test_a_path_that_faults_costs_a_second_start_of_the_ranks_and_no_more(model, tmp_path):
    fault = Fault(
        "decode_matmul.cu",
        "    wait_for_inputs();",
        "    wait_for_inputs();\n if (prefetched) x[1 << 30] = {};",
    )
    environment = {"PYTHONPATH": package_with(fault, tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    with serve(
        Cards(archs=(86,), values=True), model.folder, *LIMITS, "--lookup", 0, **environment
    ) as server:
        accuracy.check(
            accuracy.run(server, accuracy.random_prompt(20), max_tokens=4), model.oracle(), "reply"
        )
        assert re.search("illegal memory access.* without the path that was on trial", server.log())


def test_torch_takes_our_operands_for_fp8_tensor_cores():
    if torch_cuda() < 13:
        pytest.skip("the recipe needs cuBLAS 12.9")
    source = """
        import torch
        from candelabra.daemon.platforms.libraries import open_gpu
        from candelabra.ops.cuda.backend import CudaOps
        from candelabra.ops.cuda.tuning import Tuning
        from candelabra.ops.reference.random_inputs import activations, poison, randn, weight

        ops = CudaOps(open_gpu(0))
        ops.tuning = Tuning(fp8_tokens=16)
        parts, x = [weight("fp8", 48, 384, group=128), weight("bf16", 8, 384)], randn(22, 384)
        out = poison(ops, 22, 56)
        with ops.launch.watch() as kernels:
            ops.linear(out, activations(ops, x), ops.pack(parts))
        wanted = x @ torch.cat([part.dequantize() for part in parts]).T
        print("torch._scaled_mm" in [kernel.name for kernel in kernels])
        print(float((out.cpu() - wanted).norm() / wanted.norm()))
    """
    result = run(Cards(values=True), PYTHON, "-c", dedent(source))
    assert (result.returncode, LOG_MARK in result.stderr) == (0, False), result.stderr
    is_used, error = result.stdout.splitlines()
    assert is_used == "True"
    assert float(error) < 0.04
