"""Random operands for the op suite, and the comparison with the reference."""

import dataclasses
from itertools import accumulate

import torch

from candelabra.ops.operands import Batch
from candelabra.ops.reference.backend import ReferenceOps
from candelabra.ops.weight import BITS, Weight, pack_fields

REFERENCE = ReferenceOps()
FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Largest error allowed, over the largest output, for activations of each type.
ROUNDING = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
SPREADS = {"int4": 16 / 3, "int8": 256 / 3, "fp4": 3, "fp8": 100}  # about the rms of a random field's value
INT8_ACTIVATIONS = 1.5e-2  # what the CPU kernels multiply integer weights with


def randn(*shape, scale=1.0):
    """Values that every activation type holds exactly."""
    return (torch.randn(shape) * scale).bfloat16().half().float()


def weight(kind, rows, columns, group=None, zeros=False, padded=None, bias=False, experts=None, gain=False):
    """With `padded`, the matrix stores that many columns: the inputs shuffled, and some that read nothing.

    Without a `group`, a row has one scale.
    """
    stack = (experts,) if experts else ()
    perm, stored = None, padded or columns
    if padded:
        orders = torch.rand(*stack, padded).argsort(-1)
        perm = torch.where(orders < columns, orders, -1).int()
    extras = {"perm": perm, "bias": randn(rows) if bias else None}
    if kind in FLOATS:
        return Weight("plain", randn(*stack, rows, stored, scale=columns**-0.5).to(FLOATS[kind]), **extras)
    bits = BITS[kind]
    fields = torch.randint(1 << bits, (*stack, rows, stored), dtype=torch.uint8)
    if kind == "fp8":
        fields = without_nans(fields)
    shape = (*stack, rows, stored // (group or stored))
    scales = (torch.rand(shape) + 0.5) * torch.randn(shape).sign() * columns**-0.5 / SPREADS[kind]
    points = torch.randint(1 << bits, shape, dtype=torch.uint8) if zeros else None
    if gain:  # as in real files, the scales are then large: values times scales may not fit in fp16
        extras["gain"] = (torch.rand(*stack, rows) + 0.5) * scales.abs().max() / 400
        scales *= 400 / scales.abs().max()
    scales = scales.abs().to(torch.float8_e4m3fn) if kind == "fp4" else scales.half()
    return Weight(kind, pack_fields(fields, bits), scales, points, **extras)


def without_nans(codes):  # of E4M3
    return torch.where(codes % 128 == 127, codes - 1, codes)


def batch(ops, spans, page_table=None, slots=None, tokens=None, last_tokens=None):
    """spans: (row, first position, token count) for each sequence."""
    counts = [count for _, _, count in spans]
    rows = 1 + max(row for row, _, _ in spans)
    tables = {
        "tokens": [0] * sum(counts) if tokens is None else tokens,
        "positions": [p for _, first, count in spans for p in range(first, first + count)],
        "rows": [row for row, _, count in spans for _ in range(count)],
        "starts": [0, *accumulate(counts)],
        "page_table": [[0]] * rows if page_table is None else page_table,
        "slots": [0] * rows if slots is None else slots,
        "last_tokens": [0] * rows if last_tokens is None else last_tokens,
    }
    singles = next((i for i, count in enumerate(counts) if count > 1), len(counts))
    tensors = {name: ops.upload(torch.as_tensor(value, dtype=torch.int32)) for name, value in tables.items()}
    return Batch(**tensors, singles=singles, longest=max(counts))


def activations(ops, x):
    return ops.upload(x.to(ops.dtype))


def poison(ops, *shape, dtype=None):
    """Memory that an op must write before it reads."""
    return ops.upload(torch.full(shape, torch.nan, dtype=dtype or ops.dtype))


def on(ops, operand):
    """A copy of a bundle of operands with its tensors on the backend's device."""
    tensors = {name: ops.upload(value) for name, value in vars(operand).items() if torch.is_tensor(value)}
    return dataclasses.replace(operand, **tensors)


def assert_agrees(ops, compute, floor=0.0, stages=1):
    """`compute(backend)` gives the reference's result, but for `stages` roundings of the backend's."""
    got, wanted = compute(ops).float().cpu(), compute(REFERENCE)
    error = (got - wanted).abs().max() / wanted.abs().max()
    assert error <= max(ROUNDING[ops.dtype], floor) * stages**0.5


def integer_floor(ops, *weights):
    quantizes = ops.dtype == torch.float32 and any(w.kind != "plain" for w in weights)
    return INT8_ACTIVATIONS if quantizes else 0.0
