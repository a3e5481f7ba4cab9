"""The rules for a kernel that may start before the last has ended, and for prefetches."""

import pytest
import torch

from testkit.emulator import EmulatorError
from tests.emulator.bench import Bench

WAIT = 'asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");'
EARLY = "an access comes before the wait.*\n.*bench.cu"
FAULTS = {
    "a load": (f"const float y = x[1]; {WAIT} x[0] = y;", EARLY),
    "a store": (f"x[1] = 0; {WAIT} x[0] += 1;", EARLY),
    "an atomic": (f"atomicAdd(x, 1); {WAIT}", EARLY),
    "a copy": (
        f'asm volatile("cp.async.cg.shared.global [%1], [%0], 16;" :: "l"(x), "r"(n - 1)); {WAIT}',
        EARLY,
    ),
    "a store that no thread comes to": (f"if (n > 99) x[1] = 0; {WAIT}", EARLY),
    "a wait that some skip": (f"if (n) {{ {WAIT} }} x[0] = 1;", EARLY),
    "an early return": (f"if (threadIdx.x > n) return; {WAIT} x[0] = 1;", "can end without waiting"),
    "no wait": ("x[0] = 1;", "never waits for its inputs"),
}


def bulk_prefetch(address, size):
    return f'asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"({address}), "r"({size}));'


def run_overlapped(body):
    bench = Bench(f"KERNEL step(float* x, const float* weights, int n) {{ {body} }}", arch=90)
    x, weights = bench.device.upload(torch.ones(4)), bench.device.upload(torch.full([16], 3.0))
    bench.launcher.device.record(lambda: bench.launch("step", 1, 1, x, weights, 1), overlap=True)()
    return x.tolist()


def test_weights_may_be_loaded_and_prefetched_before_the_wait():
    body = f"{bulk_prefetch('weights', 64)} const float w = __ldg(weights); {WAIT} x[0] += w;"
    assert run_overlapped(body) == [4, 1, 1, 1]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_that_could_race_with_the_last_is_refused(fault):
    body, error = FAULTS[fault]
    with pytest.raises(EmulatorError, match=error):
        run_overlapped(body)


@pytest.mark.parametrize(
    ("address", "size", "error"),
    [("weights", 80, "out of bounds"), ("weights + 1", 16, "misaligned"), ("weights", "8 * n", "misaligned")],
)
def test_a_prefetch_is_checked_like_a_load(address, size, error):
    with pytest.raises(EmulatorError, match=error):
        run_overlapped(f"{bulk_prefetch(address, size)} {WAIT}")
