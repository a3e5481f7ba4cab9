"""The op suite's comparison with the reference."""

import torch

from candelabra.ops.reference.backend import ReferenceOps

REFERENCE = ReferenceOps()
# Largest error allowed, over the largest output, for activations of each type.
ROUNDING = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
INT8_ACTIVATIONS = 1.5e-2  # what the CPU kernels multiply integer weights with


def assert_agrees(ops, compute, floor=0.0, stages=1):
    """`compute(backend)` gives the reference's result, but for `stages` roundings of the backend's."""
    got, wanted = compute(ops).float().cpu(), compute(REFERENCE)
    error = (got - wanted).abs().max() / wanted.abs().max()
    assert error <= max(ROUNDING[ops.dtype], floor) * stages**0.5


def integer_floor(ops, *weights):
    quantizes = ops.dtype == torch.float32 and any(w.kind != "plain" for w in weights)
    return INT8_ACTIVATIONS if quantizes else 0.0
