"""The backends that the op suite holds to the reference."""

import pytest

from candelabra.ops.cpu.backend import CpuOps
from candelabra.ops.cpu.library import usable_isas


def cpu(isa):
    if isa not in usable_isas():
        pytest.skip(f"this processor lacks {isa}")
    return CpuOps(threads=2, isa=isa)


BACKENDS = {
    "cpu-avx2": lambda: cpu("avx2"),
    "cpu-portable": lambda: cpu("portable"),
}
