"""The backends that the op suite holds to the reference."""

from functools import cache, partial

import pytest
import torch

from candelabra.daemon.platforms.libraries import open_gpu
from candelabra.ops.cpu.backend import CpuOps
from candelabra.ops.cpu.library import usable_isas
from candelabra.ops.cuda.backend import CudaOps
from testkit.emulator import Emulator


def cpu(isa):
    return CpuOps(threads=2, isa=isa)


@cache
def _first_gpu():
    return open_gpu(0)


def real_gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return CudaOps(_first_gpu())


BACKENDS = {
    **{f"cpu-{isa}": partial(cpu, isa) for isa in usable_isas()},
    # Before Ampere: fp16, and no cp.async. The second runs its blocks and warps last to first.
    "cuda-sm75": lambda: CudaOps(Emulator(75, multiprocessors=40)),
    "cuda-sm90": lambda: CudaOps(Emulator(90, multiprocessors=132, reverse=True)),
    # From sm_100 on, NVRTC has another compiler behind it.
    "cuda-sm120": lambda: CudaOps(Emulator(120, multiprocessors=170)),
    "real-gpu": real_gpu,
}
