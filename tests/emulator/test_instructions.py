"""CUDA's own functions, compiled for old and new cards, against torch and Python's integers.

Before sm_80 or sm_89 NVIDIA's headers do bf16 and fp8 in software, so the same expectation tests different
instructions on each card.
"""

import struct
from functools import cache

import pytest
import torch

from tests.emulator.bench import Bench

ARCHS = [70, 89, 120]
COUNT = 4096
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

# CUDA expression of floats a, b, c: torch's result, relative tolerance
FLOATS = {
    "a / b": (lambda a, b, c: a / b, 0),
    "sqrtf(a)": (lambda a, b, c: a.double().sqrt(), 0),
    "fmaf(a, b, c)": (lambda a, b, c: a.double() * b + c, 1e-7),
    "fminf(a, b) + fmaxf(b, c)": (lambda a, b, c: a.fmin(b) + b.fmax(c), 0),
    "copysignf(a, b)": (lambda a, b, c: a.copysign(b), 0),
    "__saturatef(a)": (lambda a, b, c: a.nan_to_num(0).clamp(0, 1), 0),
    "floorf(a) + ceilf(b)": (lambda a, b, c: a.floor() + b.ceil(), 0),
    "rintf(a) + truncf(b)": (lambda a, b, c: a.round() + b.trunc(), 0),
    "__fmul_rd(a, b)": (lambda a, b, c: rounded(a.double() * b, torch.float32, up=False), 0),
    "__fmul_ru(a, b)": (lambda a, b, c: rounded(a.double() * b, torch.float32, up=True), 0),
    "__float2int_rz(a)": (lambda a, b, c: a.double().nan_to_num(0).trunc().clamp(-(2**31), 2**31 - 1), 0),
    "__float2uint_rn(a)": (lambda a, b, c: a.double().nan_to_num(0).round().clamp(0, 2**32 - 1), 0),
    "!(a >= b) + 2 * (b < c) + 4 * isinf(a)": (lambda a, b, c: ~(a >= b) + 2 * (b < c) + 4 * a.isinf(), 0),
    "expf(a)": (lambda a, b, c: a.exp(), 5e-7),
    "logf(a)": (lambda a, b, c: a.log(), 5e-7),
    "log1pf(a)": (lambda a, b, c: a.log1p(), 5e-7),
    "tanhf(a)": (lambda a, b, c: a.tanh(), 5e-7),
    "erff(a)": (lambda a, b, c: a.erf(), 5e-7),
    "powf(fabsf(a), 0.3f)": (lambda a, b, c: a.abs() ** 0.3, 5e-6),
    "sinf(a)": (lambda a, b, c: a.sin(), 5e-7),
    "cosf(a)": (lambda a, b, c: a.cos(), 5e-7),
    "rsqrtf(a)": (lambda a, b, c: a.rsqrt(), 5e-7),
    "__expf(a)": (lambda a, b, c: a.exp(), 2e-5),
    "log((double)a) / b": (lambda a, b, c: a.double().log() / b, 2e-7),
    "exp((double)a)": (lambda a, b, c: a.double().exp(), 2e-7),
    "sin(a * 1e6)": (lambda a, b, c: (a.double() * 1e6).sin(), 2e-7),
    "__float2half(a)": (lambda a, b, c: a.half(), 0),
    "__float2half_rd(a)": (lambda a, b, c: rounded(a, torch.half, up=False), 0),
    "__float2half_ru(a)": (lambda a, b, c: rounded(a, torch.half, up=True), 0),
    "__double2half(a)": (lambda a, b, c: a.half(), 0),
    "__float2bfloat16(a)": (lambda a, b, c: a.bfloat16(), 0),
    "__float2bfloat16_ru(a)": (lambda a, b, c: rounded(a, torch.bfloat16, up=True), 0),
    "__floats2half2_rn(a, b).y": (lambda a, b, c: b.half(), 0),
    "__floats2bfloat162_rn(a, b).x": (lambda a, b, c: a.bfloat16(), 0),
    "__hmul2(half2(a, b), half2(b, c)).y": (lambda a, b, c: b.half() * c.half(), 0),
    "__hsub(half(a), half(b))": (lambda a, b, c: a.half() - b.half(), 0),
    "__hfma2(half2(a, b), half2(b, b), half2(c, a)).x": (lambda a, b, c: fma(a, b, c, torch.half), 1e-3),
    "__hmax2(half2(a, b), half2(b, c)).y": (lambda a, b, c: b.half().fmax(c.half()), 0),
    "__hgt2(half2(a, b), half2(b, c)).y": (lambda a, b, c: b.half() > c.half(), 0),
    "__hmul2(nv_bfloat162(a, b), nv_bfloat162(b, c)).y": (lambda a, b, c: b.bfloat16() * c.bfloat16(), 0),
    "__hadd(nv_bfloat16(a), nv_bfloat16(b))": (lambda a, b, c: a.bfloat16() + b.bfloat16(), 0),
    "__nv_fp8_e4m3(a)": (lambda a, b, c: a.clamp(-448, 448).to(E4M3), 0),
    "__nv_fp8_e5m2(a)": (lambda a, b, c: a.clamp(-57344, 57344).to(E5M2), 0),
    "float2(__nv_fp8x2_e4m3(make_float2(a, b))).y": (lambda a, b, c: b.clamp(-448, 448).to(E4M3), 0),
}

# CUDA expression of unsigned a, b, c: the same in Python, modulo 2**32
INTEGERS = {
    "a / (b | 1) + a % (c | 1)": lambda a, b, c: a // (b | 1) + a % (c | 1),
    "(int)a / (int)(b >> 9 | 1)": lambda a, b, c: int(signed(a) / (b >> 9 | 1)),
    "__umulhi(a, b) + __mulhi(b, c)": lambda a, b, c: (a * b >> 32) + (signed(b) * signed(c) >> 32),
    "__umul64hi(wide(a, b), wide(b, c)) >> 9": lambda a, b, c: (a << 32 | b) * (b << 32 | c) >> 73,
    "wide(a, b) / (c | 1) >> (a & 31)": lambda a, b, c: (a << 32 | b) // (c | 1) >> (a & 31),
    "(long long)wide(a, b) >> (c & 63)": lambda a, b, c: (signed(a) << 32 | b) >> (c & 63),
    "min((int)a, (int)b) + max(b, c)": lambda a, b, c: min(signed(a), signed(b)) + max(b, c),
    "(short)a * (signed char)b": lambda a, b, c: signed(a, 16) * signed(b, 8),
    "__mul24(a, b)": lambda a, b, c: signed(a, 24) * signed(b, 24),
    "__popc(a) + 64 * __clz(b)": lambda a, b, c: a.bit_count() + 64 * (32 - b.bit_length()),
    "__ffs(a)": lambda a, b, c: (a & -a).bit_length(),
    "__brev(a)": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "__funnelshift_l(a, b, c)": lambda a, b, c: (b << 32 | a) << (c & 31) >> 32,
    "__funnelshift_rc(a, b, c & 63)": lambda a, b, c: (b << 32 | a) >> min(c & 63, 32),
    "__dp4a((int)a, (int)b, (int)c)": lambda a, b, c: (
        c + sum(signed(a >> i, 8) * signed(b >> i, 8) for i in (0, 8, 16, 24))
    ),
    "__float_as_uint(__uint2float_rz(a))": lambda a, b, c: float_bits(a & -1 << max(a.bit_length() - 24, 0)),
    'PTX("lop3.b32 %0, %1, %2, %3, 0x6a;", a, b, c)': lambda a, b, c: (a & b) ^ c,
    'PTX("lop3.b32 %0, %1, %2, %3, (0xf0 & ~0xcc) | 0xaa;", a, b, c)': lambda a, b, c: (a & ~b) | c,
    'PTX("prmt.b32 %0, %1, %2, 0x72c1;", a, b, c)': lambda a, b, c: (
        b & 0xFF000000 | a & 0xFF0000 | (0xFF00 if b & 0x80 else 0) | a >> 8 & 0xFF
    ),
    'PTX("bfe.s32 %0, %1, %2, 5;", a, b & 15, c)': lambda a, b, c: signed(a >> (b & 15), 5),
    'PTX("bfi.b32 %0, %1, %2, 8, 4;", a, b, c)': lambda a, b, c: b & ~0xF00 | (a & 15) << 8,
    'PTX("shl.b32 %0, %1, %2;", a, b & 63, c)': lambda a, b, c: a << (b & 63),
    'PTX("{.reg .b32 t; sub.cc.u32 t, %1, %2; subc.u32 %0, %3, 1;}", a, b, c)': lambda a, b, c: (
        c - 1 - (a < b)
    ),
    "TABLE[a % 5]": lambda a, b, c: [2, 3, 5, 7, 11][a % 5],
    "from_local_array(a, b)": lambda a, b, c: a * (b % 24),
    "by_switch(a, b)": lambda a, b, c: [b + 1, b * b, b >> 3, ~b, b ^ a, b // 7, b - a, 9][a % 8],
    "steps_to_one(a % 100 + 1)": lambda a, b, c: steps_to_one(a % 100 + 1),
}

SOURCE = r"""
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#define PTX(text, a, b, c) [&] { unsigned d; asm(text : "=r"(d) : "r"(a), "r"(b), "r"(c)); return d; }()
__constant__ unsigned TABLE[] = {2, 3, 5, 7, 11};
__device__ unsigned long long wide(unsigned long long high, unsigned low) { return high << 32 | low; }
__device__ __noinline__ unsigned from_local_array(unsigned a, unsigned b) {
    unsigned multiples[24];
    for (int i = 0; i < 24; i++) multiples[i] = a * i;
    return multiples[b % 24];
}
__device__ unsigned by_switch(unsigned a, unsigned b) {
    switch (a % 8) {
        case 0: return b + 1;  case 1: return b * b;  case 2: return b >> 3;  case 3: return ~b;
        case 4: return b ^ a;  case 5: return b / 7;  case 6: return b - a;   default: return 9;
    }
}
__device__ unsigned steps_to_one(unsigned n) {
    unsigned steps = 0;
    for (; n != 1; steps++) n = n % 2 ? 3 * n + 1 : n / 2;
    return steps;
}
"""


def signed(x, bits=32):
    return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def float_bits(x):
    return int.from_bytes(struct.pack("<f", x), "little")


def steps_to_one(n):
    return 0 if n == 1 else 1 + steps_to_one(3 * n + 1 if n % 2 else n // 2)


def fma(a, b, c, dtype):
    return (a.to(dtype).double() * b.to(dtype).double() + c.to(dtype).double()).to(dtype)


def rounded(x, dtype, up):
    near = x.to(dtype)
    beyond = torch.full_like(near, torch.inf if up else -torch.inf)
    return torch.where(near < x if up else near > x, near.nextafter(beyond), near)


def kernel(name, kind, expressions):
    rows = "\n".join(f"out[{row * COUNT} + i] = ({kind})({text});" for row, text in enumerate(expressions))
    return f"""
KERNEL {name}({kind}* out, const {kind}* in) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    {kind} a = in[i], b = in[{COUNT} + i], c = in[{2 * COUNT} + i];
    {rows}
}}"""


@cache
def bench(arch):
    return Bench(SOURCE + kernel("floats", "float", FLOATS) + kernel("integers", "unsigned", INTEGERS), arch)


@pytest.mark.parametrize("arch", ARCHS)
def test_floats(arch):
    generator = torch.Generator().manual_seed(0)
    scales = 2.0 ** torch.randint(-26, 24, (3, COUNT), generator=generator)
    inputs = torch.randn(3, COUNT, generator=generator) * scales
    inputs[:, 1000:2000] = torch.randint(-4096, 4096, (3, 1000), generator=generator) / 64  # many exact ties
    edges = torch.tensor([0, -0.0, 1, torch.inf, -torch.inf, torch.nan, 65520, 464, 3e38])
    inputs[:, : len(edges) ** 3] = torch.cartesian_prod(edges, edges, edges).T
    results = bench(arch).run("floats", COUNT // 128, 128, torch.empty(len(FLOATS), COUNT), inputs)
    for result, (text, (expected, tolerance)) in zip(results, FLOATS.items(), strict=True):
        close = torch.isclose(result, expected(*inputs).float(), tolerance, 1e-37, equal_nan=True)
        assert close.all(), f"{text} is {result[~close][0]} for {inputs[:, ~close][:, 0].tolist()}"


@pytest.mark.parametrize("arch", ARCHS)
def test_integers(arch):
    inputs = torch.randint(2**32, (3, COUNT), generator=torch.Generator().manual_seed(0))
    edges = torch.tensor([0, 1, 32, 2**31 - 1, 2**31, 2**32 - 1])
    inputs[:, : len(edges) ** 3] = torch.cartesian_prod(edges, edges, edges).T
    out = torch.empty(len(INTEGERS), COUNT, dtype=torch.uint32)
    results = bench(arch).run("integers", COUNT // 128, 128, out, inputs.to(torch.uint32))
    for result, (text, expected) in zip(results, INTEGERS.items(), strict=True):
        assert result.tolist() == [expected(*row) % 2**32 for row in inputs.T.tolist()], text
