"""The forms that GGUF's types take on the card: their size, their exactness, and their launches."""

import numpy as np
import pytest
import torch

from candelabra.daemon.platforms.meta_ops import Ledger
from candelabra.models.weights.gguf.decoding import BLOCK_TYPES, decode
from candelabra.ops.cuda.backend import CudaOps
from candelabra.ops.cuda.driver import AbsentGpu
from candelabra.ops.interface import AddNorm
from candelabra.ops.operands import Moe
from candelabra.ops.reference.random_inputs import activations, batch, poison, randn, weight
from candelabra.pretrained.gguf.types import TYPES
from testkit import gguf_blocks
from testkit.emulator import Counts, Emulator
from testkit.launches import FOLDING, PREFETCHING
from tests.ops.cases import assert_agrees
from tests.ops.test_matmul import LEVELS, check_linear, mlp_weights, packed

Q4_K = {"kind": "int4", "group": 32, "block": 256, "minimums": True}
Q5_K = Q4_K | {"kind": "int5"}
Q6_K = {"kind": "int6", "group": 16, "block": 256}
Q8_0 = {"kind": "int8", "group": 32}
IQ4_XS = {"kind": "int4", "group": 32, "block": 256, "levels": LEVELS}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def emulated(arch=90):
    return CudaOps(Emulator(arch, 8))


def from_blocks(name, rows, columns):
    """The weight, and what the gguf package makes of its bytes. Some scales are zero, subnormal or huge."""
    data, block_type = gguf_blocks.random_blocks(name, rows, columns), BLOCK_TYPES[name]
    stored = decode(block_type, data, np.arange(rows), np.arange(columns // block_type.width))
    return stored, gguf_blocks.dequantize(name, data)


def embed(ops, table, tokens):
    out = poison(ops, len(tokens), table.columns, dtype=torch.float32)
    step = batch(ops, [(1, 0, len(tokens))], tokens=tokens, last_tokens=[0, 120])
    ops.embed(out, ops.pack([table]), 100, 2.0, step)
    return out / 2


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_type_takes_what_the_plan_counts_and_little_more_than_its_file(name):
    stored, _ = from_blocks(name, 16, 2048)
    [part] = emulated().pack([stored])
    ops, shapes = CudaOps(AbsentGpu(90)), stored.map(lambda tensor: tensor.to("meta"))
    with Ledger() as ledger:
        [planned] = ops.pack([shapes])
    assert part.nbytes == ledger.nbytes == stored.nbytes
    assert planned.form == part.form
    file_bits = 8 * TYPES[name].block_bytes / TYPES[name].block
    assert 8 * part.nbytes / (16 * 2048) <= (1.1 * file_bits if file_bits >= 4 else 5.125)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_an_embedding_of_any_type_is_exact(name):
    stored, values = from_blocks(name, 37, 512)
    got = embed(emulated(), stored, [-1, 99, 137, *range(100, 137)])  # the last sampled; two of other ranks
    torch.testing.assert_close(
        got, torch.cat([values[20:21], torch.zeros(2, 512), values]), rtol=2e-7, atol=0
    )


@pytest.mark.parametrize(("columns", "block"), [(16, 16), (80, 80), (96, 32), (240, 48)])
def test_blocks_may_end_within_a_chunk(columns, block):
    ops, stored = emulated(), weight("int4", 21, columns, group=16, block=block, minimums=True)
    torch.testing.assert_close(embed(ops, stored, list(range(100, 121))), stored.dequantize())
    for tokens in 2, 19:
        check_linear(ops, tokens, columns, [stored])


@pytest.mark.parametrize(("arch", "tokens"), [(75, 8), (90, 8), (90, 64)])
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "IQ4_XS"])
def test_products_keep_scales_that_no_activation_could_hold(name, arch, tokens):
    ops, (stored, values) = emulated(arch), from_blocks(name, 16, 256)
    x, out = randn(tokens, 256), poison(ops, tokens, 16, dtype=torch.float32)
    ops.linear(out, activations(ops, x), ops.pack([stored]))
    assert ((out - x @ values.T).abs() <= 1e-6 * x.abs() @ values.abs().T).all()


@pytest.mark.parametrize(
    ("forms", "launches"),
    [([Q4_K, Q4_K, Q6_K], 1), ([Q6_K, Q4_K, Q4_K], 1), ([Q8_0, Q4_K, Q6_K], 2)],
    ids=["v differs", "q differs", "all differ"],
)
def test_two_forms_share_a_launch(forms, launches):
    ops = emulated()
    parts = [weight(rows=rows, columns=512, **form) for rows, form in zip((24, 40, 21), forms, strict=True)]
    with ops.gpu.count() as counts:
        check_linear(ops, 3, 512, parts, spare=2)
    assert len(counts) == launches


def test_a_gate_and_an_up_of_two_forms_share_a_launch_with_their_norm():
    ops, weights = emulated(), mlp_weights(256, 256, IQ4_XS, up=Q5_K, down=Q6_K)
    ops.tuning, start, gain = FOLDING, torch.randn(3, 256), 1 + torch.randn(256) / 4

    def compute(ops):
        out, norm = poison(ops, 3, 256), AddNorm(ops.upload(start), None, 1, ops.upload(gain), 0.1)
        ops.add_norm_mlp(out, poison(ops, 3, 256), norm, packed(ops, weights))
        return out

    with ops.gpu.count() as counts:
        assert_agrees(ops, compute, stages=4)
    assert len(counts) == 2


@pytest.mark.parametrize(
    ("routed", "shared"),
    [((Q4_K, Q4_K, Q6_K), (Q8_0, Q8_0, Q8_0)), ((IQ4_XS, Q5_K, Q6_K), (Q5_K, IQ4_XS, Q8_0))],
    ids=["Q4_K_M", "gates and ups differ"],
)
def test_mixed_experts_take_three_launches_with_the_same_bits_in_any_batch(routed, shared):
    ops, router, x = emulated(), weight("bf16", 5, 512), randn(7, 512)
    experts, everyones = mlp_weights(512, 256, *routed, experts=4), mlp_weights(512, 256, *shared)

    def compute(ops, x=x):
        moe = Moe(ops.pack([router]), packed(ops, experts), 4, 2, True, packed(ops, everyones))
        out = poison(ops, len(x), 512)
        ops.moe(out, activations(ops, x), moe)
        return out

    assert_agrees(ops, compute, stages=3)
    together = compute(ops)
    ops.tuning, ops.gpu.reverse = PREFETCHING, True
    with ops.gpu.count() as counts:
        assert torch.equal(compute(ops, x[5:6]), together[5:6])
    assert [each.name for each in counts] == ["decode_route", "decode_matmul", "decode_down"]


@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize("form", [Q4_K, Q6_K, IQ4_XS], ids=["Q4_K", "Q6_K", "IQ4_XS"])
def test_each_byte_is_read_in_whole_sectors_without_bank_conflicts(form, tokens):
    ops, stored = emulated(), weight(rows=128, columns=1024, **form)
    [part] = ops.pack([stored])
    ops.gpu.watched = part.codes
    with ops.gpu.count() as launches:
        ops.linear(poison(ops, tokens, 128), activations(ops, randn(tokens, 1024)), [part])
    counts = sum(launches, Counts())
    assert counts.watched_read == part.codes.nbytes
    assert counts.sectors < 1.001 * counts.ideal_sectors
    assert counts.wavefronts == counts.ideal_wavefronts
