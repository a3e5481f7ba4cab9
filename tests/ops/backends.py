"""The backends that the op suite holds to the reference."""

import pytest

from candelabra.ops.cpu.backend import CpuOps
from candelabra.ops.cpu.library import usable_isas
from candelabra.ops.cuda.backend import CudaOps
from tests.emulator import Emulator


def cpu(isa):
    if isa not in usable_isas():
        pytest.skip(f"this processor lacks {isa}")
    return CpuOps(threads=2, isa=isa)


BACKENDS = {
    "cpu-avx2": lambda: cpu("avx2"),
    "cpu-portable": lambda: cpu("portable"),
    # Before Ampere: fp16, and no cp.async. The second runs its blocks and warps last to first.
    "cuda-sm75": lambda: CudaOps(Emulator(75, multiprocessors=40)),
    "cuda-sm90": lambda: CudaOps(Emulator(90, multiprocessors=132, reverse=True)),
}
