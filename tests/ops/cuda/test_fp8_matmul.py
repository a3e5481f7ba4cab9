"""The kernels around torch's fp8 product, with a stand-in for it. tests/virtual_card calls the real one."""

import pytest
import torch

from candelabra.ops.cuda import cublas
from candelabra.ops.cuda.backend import CudaOps
from candelabra.ops.cuda.tuning import Tuning
from candelabra.ops.reference.random_inputs import activations, poison, randn, weight
from testkit.emulator import Emulator
from testkit.scaled_mm import scaled_mm

WIDTH = 1152  # a token takes two blocks of threads, and the second is partly idle


@pytest.fixture(params=[torch.bfloat16, torch.float16])
def ops(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(cublas, "SLAB_BYTES", 32 * WIDTH)
    ops = CudaOps(Emulator(90, 4), request.param)
    ops.tuning = Tuning(fp8_tokens=16)
    return ops


def multiply(ops, x, matrix):
    out = poison(ops, len(x), matrix.rows)
    with ops.gpu.count() as launches:
        ops.linear(out, activations(ops, x), ops.pack([matrix]))
    return out.float(), [each.name for each in launches]


def rounded(x):
    """By torch's own conversion."""
    blocks = x.unflatten(1, (-1, 128))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448
    return ((blocks * (1 / scales)).to(torch.float8_e4m3fn).float() * scales).flatten(1)


def test_activations_are_rounded_by_block_and_weights_lose_nothing(ops):
    matrix = weight("fp8", 80, WIDTH, group=128, gain=True, bias=True)
    x = randn(22, WIDTH) * 2.0 ** torch.randint(-3, 4, (22, WIDTH // 128)).repeat_interleave(128, 1)
    x[3, :128] = 0
    got, launches = multiply(ops, x, matrix)
    assert launches == [
        "fp8_tokens",
        *["fp8_weights"] * 3,
        "decode_matmul",
    ]  # the last takes the 2 odd tokens
    wanted = torch.cat([rounded(x[:20]), x[20:]]) @ matrix.dequantize().T + matrix.bias
    assert (got - wanted).abs().max() < 2 * torch.finfo(ops.dtype).eps * wanted.abs().max()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_activation_that_is_not_finite_spoils_its_token_alone(ops, value):
    x = randn(20, WIDTH)
    x[7, 300] = value
    got, _ = multiply(ops, x, weight("fp8", 16, WIDTH, group=128))
    assert got.isfinite().all(1).tolist() == [token != 7 for token in range(20)]


@pytest.mark.parametrize("form", [{"group": 64}, {"group": None}, {"rows": 24}, {"kind": "int8"}], ids=str)
def test_other_weights_keep_their_16_bit_activations(ops, form):
    matrix = weight(**{"kind": "fp8", "rows": 16, "columns": WIDTH, "group": 128} | form)
    assert multiply(ops, randn(20, WIDTH), matrix)[1] == ["batch_matmul"]
