"""Each check catches a planted bug, and passes the same kernel without it."""

import re

import pytest
import torch

from candelabra.ops.cuda.compiler import Binary
from candelabra.ops.cuda.signature import read_signature
from testkit.emulator import Counts, Emulator, EmulatorError
from tests.emulator.bench import Bench

SOURCE = r"""
#define T threadIdx.x
KERNEL read_past_the_end(float* x, int bug) { x[T] = x[T + 192 + bug]; }
KERNEL write_before_the_start(float* x, int bug) { x[(int)T - bug] = 1; }
KERNEL misaligned(float* x, int bug) { ((float4*)x)[T] = *(float4*)(x + 4 * T + (T == 9) * bug); }
KERNEL past_a_shared_array(float* x, int bug) {
    __shared__ float first[64], second[64];
    second[T] = 1;
    first[T + bug] = 2;
    __syncthreads();
    x[T] = first[63 - T] + second[63 - T];
}
KERNEL past_dynamic_shared(float* x, int bug) { extern __shared__ float tile[]; tile[T + bug] = x[T]; }
KERNEL past_a_local_array(float* x, int bug) {
    float values[40];
    for (int i = 0; i < 40; i++) values[i] = x[i];
    x[64 + T] = values[39 + bug];
}
KERNEL uninitialised(float* x, int bug) {
    __shared__ float tile[64];
    if (!bug || blockIdx.x == 0 || T != 5) tile[T] = x[T];
    __syncthreads();
    x[T] = tile[63 - T];
}
// Warp 0 runs first and only warp 1 reads its values, so the result is right even with the bug.
KERNEL no_barrier_before_reading(float* x, int bug) {
    __shared__ float tile[64];
    tile[T] = x[T];
    if (!bug) __syncthreads();
    x[T] = tile[T % 32];
}
KERNEL no_barrier_before_reuse(float* x, int bug) {
    __shared__ float4 tile[64];
    tile[T] = ((float4*)x)[T];
    __syncthreads();
    x[T] = ((float*)tile)[130];
    if (!bug) __syncthreads();
    ((volatile float*)tile)[98 + T] = 0;
}
KERNEL no_syncwarp(float* x, int bug) {
    __shared__ short tile[64];
    tile[T] = x[T];
    if (!bug) __syncwarp();
    x[T] = tile[T ^ 1];
}
KERNEL syncwarp_for_two_warps(float* x, int bug) {
    __shared__ float tile[64];
    tile[T] = x[T];
    __syncwarp();
    x[T] = tile[bug ? T % 32 : T ^ 1];
}
KERNEL two_writers(float* x, int bug) { __shared__ volatile int flag; flag = bug ? T : 1; }
KERNEL atomics_without_a_barrier(float* x, int bug) {
    __shared__ int total;
    total = 0;
    __syncthreads();
    atomicAdd(&total, 1);
    if (!bug) __syncthreads();
    if (T == 63) x[0] = total;
}
__device__ void copy(float* to, const float* from, int bytes = 4) {
    unsigned address = __cvta_generic_to_shared(to);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                 ::"r"(address), "l"(from), "r"(bytes) : "memory");
    asm volatile("cp.async.commit_group;" ::: "memory");
}
KERNEL wait_count_off_by_one(float* x, int bug) {
    __shared__ float stages[2][64];
    copy(&stages[0][T], x + T);
    copy(&stages[1][T], x + 64 + T);
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    __syncthreads();
    x[T] = stages[bug][63 - T];
}
KERNEL barrier_before_the_wait(float* x, int bug) {
    __shared__ float tile[64];
    copy(tile + T, x + T);
    __syncthreads();
    asm volatile("cp.async.wait_all;" ::: "memory");
    if (!bug) __syncthreads();
    x[T] = tile[T % 32];
}
KERNEL copy_past_the_end(float* x, int bug) { __shared__ float tile[64]; copy(tile + T, x + 256, 4 * bug); }
KERNEL barrier_in_half_a_warp(float* x, int bug) { if (!bug || T % 32 < 16) __syncthreads(); x[T] = 1; }
KERNEL warps_at_different_barriers(float* x, int bug) {
    if (bug && T < 32) asm volatile("bar.sync 0; // one");
    else asm volatile("bar.sync 0; // another");
}
KERNEL shuffle_without_all_lanes(float* x, int bug) {
    if (T % 32 < 16) x[T] = __shfl_xor_sync(bug ? ~0u : 0xffff, x[T], 1);
    __syncthreads();
}
KERNEL endless(float* x, int bug) { while (((volatile float*)x)[0] < bug) {} }
KERNEL trapping(float* x, int bug) { if (bug) __trap(); }

KERNEL __launch_bounds__(128) gather(float* out, const float* x, int stride) { out[T] = x[T * stride]; }
KERNEL banks(float* out, int stride) {
    __shared__ float tile[32 * 33];
    ((volatile float*)tile)[T * stride] = 1;
}
"""

BUGS = {
    "read_past_the_end": r"read out of bounds.*thread \(63, 0, 0\).*byte 1024 of tensor 0",
    "write_before_the_start": r"write out of bounds.*thread \(0, 0, 0\).*byte -4 of tensor 0",
    "misaligned": r"misaligned.*thread \(9, 0, 0\)",
    "past_a_shared_array": r"write out of bounds.*byte 256 of \w+first",
    "past_dynamic_shared": "write out of bounds.*byte 256 of dynamic shared memory",
    "past_a_local_array": "read out of bounds.*byte 160 of __local",
    "uninitialised": r"uninitialised.*block \(1, 0, 0\), thread \(58, 0, 0\)",
    "no_barrier_before_reading": r"read after write.*thread \(32, 0, 0\).*against thread \(0, 0, 0\)",
    "no_barrier_before_reuse": r"write after read.*thread \(32, 0, 0\)",
    "no_syncwarp": "read after write",
    "syncwarp_for_two_warps": "read after write",
    "two_writers": "write after write",
    "atomics_without_a_barrier": "read after write",
    "wait_count_off_by_one": "before the wait for its cp.async",
    "barrier_before_the_wait": "read after write",
    "copy_past_the_end": "read out of bounds",
    "barrier_in_half_a_warp": "divergent barrier",
    "warps_at_different_barriers": "divergent barrier",
    "shuffle_without_all_lanes": "divergent barrier or warp collective",
    "endless": "endless loop",
    "trapping": "trap",
}


@pytest.fixture(scope="module")
def bench():
    bench = Bench(SOURCE)
    bench.device.max_loops = 1000
    return bench


@pytest.mark.parametrize("name", BUGS)
def test_planted_bug(bench, name):
    bench.run(name, 2, 64, torch.zeros(256), 0, shared=256)
    with pytest.raises(EmulatorError, match=re.compile(BUGS[name], re.DOTALL)):
        bench.run(name, 2, 64, torch.zeros(256), 1, shared=256)


def test_an_error_names_the_source_lines_of_both_threads(bench):
    def line(text):
        return SOURCE[: SOURCE.index(text)].count("\n") + 1

    read, copy, call = line("x[T] = stages[bug]"), line('"r"(bytes)'), line("copy(&stages[1]")
    pattern = rf"at bench.cu:{read}: ld.shared(.|\n)*at bench.cu:{copy} in bench.cu:{call}: cp.async"
    with pytest.raises(EmulatorError, match=pattern):
        bench.run("wait_count_off_by_one", 1, 64, torch.zeros(256), 1)


def test_bounds_are_those_of_the_view(bench):
    out, table = bench.device.empty([8], torch.float32), bench.device.upload(torch.arange(64.0).view(8, 8))
    bench.launch("gather", 1, 8, out, table[2], 1)
    bench.launch("gather", 1, 8, out, table[:, 3:5], 8)
    assert out.tolist() == table[:, 3].tolist()
    for view, stride in [(table[2], 2), (table[:, 3:5], 1), (None, 1)]:
        with pytest.raises(EmulatorError, match="read out of bounds"):
            bench.launch("gather", 1, 8, out, view, stride)


@pytest.mark.parametrize(
    ("name", "grid", "block", "shared", "message"),
    [
        ("gather", 1, 256, 0, "launch bounds"),
        ("gather", (1, 65536), 1, 0, "out of range"),
        ("banks", 1, 32, 99 * 1024, "bytes of shared memory"),
    ],
)
def test_launches_that_a_driver_would_refuse(bench, name, grid, block, shared, message):
    tensors = [torch.zeros(256)] * (2 if name == "gather" else 1)
    with pytest.raises(EmulatorError, match=message):
        bench.run(name, grid, block, *tensors, 1, shared=shared)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("wgmma.fence.sync.aligned;", "unknown opcode"),
        ("vabsdiff.u32.u32.u32 %r0, %r0, %r0;", "unknown form"),
        ("add.sat.s32 %r0, %r0, 1;", "unknown modifier .sat"),
        ("ld.shared::cluster.u32 %r0, [%r0];", "unknown modifier .shared::cluster"),
        ("redux.sync.min.f32 %r0, %r0, -1;", "unknown operation"),
        ("mov.u32 %r0, %clock;", "unknown operand %clock"),
    ],
)
def test_what_is_unknown_is_refused(statement, message):
    ptx = f".visible .entry k() {{ .reg .b32 %r<1>; {statement} }}"
    with pytest.raises(EmulatorError, match=message):
        Emulator(90).load(Binary(b"", ptx, ""), read_signature("k", "k() {}", ptx))


def test_global_counters(bench):
    with bench.device.count() as counts:
        for stride in (1, 8, 0):
            bench.run("gather", 2, 32, torch.zeros(32), torch.zeros(256), stride)
    assert [(c.read, c.distinct_read) for c in counts] == [(256, 128), (256, 128), (8, 4)]
    assert [(c.sectors, c.ideal_sectors) for c in counts] == [(16, 16), (72, 16), (10, 10)]
    total = sum(counts, Counts())
    assert (total.launches, total.written, total.distinct_written) == (3, 768, 384)


def test_bank_counters(bench):
    with bench.device.count() as counts:
        for stride in (1, 2, 32, 33, 0):
            bench.run("banks", 1, 32, torch.zeros(1), stride)
    assert [(c.wavefronts, c.ideal_wavefronts) for c in counts] == [(1, 1), (2, 1), (32, 1), (1, 1), (1, 1)]
