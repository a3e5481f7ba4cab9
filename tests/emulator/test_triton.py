"""PTX from another compiler, which is known to work on real cards.

If the emulator and our kernels shared a wrong idea of a fragment's layout, only these tests would notice.
"""

from itertools import zip_longest

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from candelabra.ops.cuda.compiler import Binary
from candelabra.ops.cuda.signature import read_signature
from testkit.emulator import Emulator

NAMES = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32"}


@triton.jit
def matmul(out, a, b, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    columns = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 32):
        k = start + tl.arange(0, 32)
        left = tl.load(a + rows * K + k[None, :], mask=rows < M, other=0.0)
        total = tl.dot(left, tl.load(b + k[:, None] * N + columns), total)
    tl.store(out + rows * N + columns, total, mask=rows < M)


@triton.jit
def attention(out, q, k, v, LENGTH: tl.constexpr):
    rows, dims = tl.arange(0, 64)[:, None], tl.arange(0, 32)[None, :]
    queries = tl.load(q + rows * 32 + dims)
    peak = tl.full((64,), -float("inf"), tl.float32)
    weight = tl.zeros((64,), tl.float32)
    total = tl.zeros((64, 32), tl.float32)
    for start in range(0, LENGTH, 32):
        keys = start + tl.arange(0, 32)
        scores = tl.dot(queries, tl.trans(tl.load(k + keys[:, None] * 32 + dims))) * 0.25
        scores = tl.where(keys[None, :] <= rows + LENGTH - 64, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        values = tl.load(v + keys[:, None] * 32 + dims)
        total = tl.dot(shares.to(values.dtype), values, total * decay[:, None])
        peak, weight = new_peak, weight * decay + tl.sum(shares, 1)
    tl.store(out + rows * 32 + dims, total / weight[:, None])


def run(kernel, grid, tensors, **constants):
    """The first tensor as the kernel left it, and the PTX."""
    types = {name: NAMES[tensor.dtype] for name, tensor in zip(kernel.arg_names, tensors, strict=False)}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(tensors))}
    source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants, aligned)
    options = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": True}
    compiled = triton.compile(source, GPUTarget("cuda", 80, 32), options)
    ptx, device = compiled.asm["ptx"], Emulator(80)
    names = [
        f"pointer_{index}" for index in range(ptx.count(".param .u64"))
    ]  # Triton appends some of its own
    source = f"{compiled.name}({', '.join(f'void* {name}' for name in names)}) {{}}"
    signature, given, tensors = read_signature(compiled.name, source, ptx), map(device.upload, tensors), []
    packed = signature.pack(dict(zip_longest(names, given)), tensors)
    device.load(Binary(b"", ptx, ""), signature)(grid, (128, 1, 1), compiled.metadata.shared, packed, tensors)
    return tensors[0], ptx


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_matmul(dtype):
    torch.manual_seed(0)
    a, b = torch.randn(100, 256).to(dtype), torch.randn(256, 128).to(dtype)
    out, ptx = run(matmul, (2, 2, 1), [torch.empty(100, 128), a, b], M=100, N=128, K=256)
    assert all(text in ptx for text in ("cp.async.cg", "ldmatrix", ".trans", "mma.sync.aligned.m16n8k16"))
    torch.testing.assert_close(out, a.float() @ b.float(), atol=1e-4, rtol=1e-5)


def test_attention():
    torch.manual_seed(0)
    q, k, v = (torch.randn(length, 32).bfloat16() for length in (64, 128, 128))
    out, ptx = run(attention, (1, 1, 1), [torch.empty(64, 32), q, k, v], LENGTH=128)
    assert "shfl.sync.bfly" in ptx
    scores = (q.float() @ k.float().T * 0.25).masked_fill(torch.ones(64, 128).triu(65).bool(), -torch.inf)
    torch.testing.assert_close(out, scores.softmax(-1) @ v.float(), atol=5e-3, rtol=0)
