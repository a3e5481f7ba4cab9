"""Instructions that involve more than one thread."""

import pytest
import torch

from tests.emulator.bench import Bench

LANE = torch.arange(32)
X = torch.randint(8, (32,), generator=torch.Generator().manual_seed(0))


def mask(flags):
    return (flags.long() << LANE).sum(-1)


# CUDA expression of the lane and its x: the result in every lane
COLLECTIVES = {
    "__shfl_sync(~0u, x, 3 * lane)": X[3 * LANE % 32],
    "__shfl_sync(~0u, x, 2, 8)": X[LANE // 8 * 8 + 2],
    "__shfl_up_sync(~0u, x, 3, 16)": X[torch.where(LANE % 16 >= 3, LANE - 3, LANE)],
    "__shfl_down_sync(~0u, x, 5, 8)": X[torch.where(LANE % 8 < 3, LANE + 5, LANE)],
    "__shfl_xor_sync(~0u, x, 9)": X[LANE ^ 9],
    "lane < 16 ? __shfl_xor_sync(0xffff, x, 1) : __shfl_xor_sync(0xffff0000, x, 2)": X[
        LANE ^ (1 + LANE // 16)
    ],
    "__ballot_sync(~0u, x > 3)": mask(X > 3),
    "__any_sync(~0u, lane == 7) + 2 * __all_sync(~0u, lane != 7) + 4 * __all_sync(~0u, x < 8)": 5,
    "__match_any_sync(~0u, x)": mask(X[:, None] == X),
    "__reduce_add_sync(~0u, x)": X.sum(),
    "__reduce_min_sync(0xffu << lane / 8 * 8, x - 4) + 4": X.view(4, 8).amin(1).repeat_interleave(8),
    "__syncthreads_count(x > 3)": 2 * (X > 3).sum(),
    "!!__syncthreads_and(threadIdx.x != 40) + 2 * !!__syncthreads_or(threadIdx.x == 40)": 2,
}

SOURCE = r"""
#include <cuda_bf16.h>
#include <cuda_fp16.h>

KERNEL collectives(long long* out, const long long* in) {
    int lane = threadIdx.x % 32, x = in[lane];
    ROWS
}

KERNEL atomics(int* totals, float* sum, half2* halves, nv_bfloat162* brains) {
    __shared__ int histogram[4];
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (threadIdx.x < 4) histogram[threadIdx.x] = 0;
    __syncthreads();
    atomicAdd(&histogram[i % 3], 1);
    __syncthreads();
    if (threadIdx.x < 3) atomicAdd(&totals[threadIdx.x], histogram[threadIdx.x]);
    atomicMin(&totals[3], 5 - i);
    atomicOr(&totals[4], 1 << i % 7);
    atomicInc((unsigned*)&totals[5], 9);
    for (int seen = 0, old; (old = atomicCAS(&totals[6], seen, seen + 2)) != seen;) seen = old;
    atomicAdd(sum, 0.5f * i);
    atomicAdd(halves, half2(1, -2));
    atomicAdd(brains, nv_bfloat162(0.5f, 1));
}

KERNEL wait_for_the_next_block(volatile int* turn, int* order) {
    if (threadIdx.x == 0) {
        while (*turn != gridDim.x - 1 - blockIdx.x) {}
        order[*turn] = blockIdx.x;
        __threadfence();
        *turn = *turn + 1;
    }
    __syncthreads();
}

KERNEL indices(int* out) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x, lane;
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    out[block * blockDim.x * blockDim.y * blockDim.z + thread] = 100 * block + lane;
}

KERNEL last_block_wins(int* out) { *out = blockIdx.x; }

KERNEL small_mma(float2* d, const unsigned* a, const unsigned* b) {
    int lane = threadIdx.x;
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[lane].x), "+f"(d[lane].y), "+f"(d[32 + lane].x), "+f"(d[32 + lane].y)
        : "r"(a[lane]), "r"(a[32 + lane]), "r"(b[lane]));
}

KERNEL either_space(int* out, const int* in) {
    __shared__ int tile[32];
    tile[threadIdx.x] = -threadIdx.x;
    const int* volatile pointer = threadIdx.x % 2 ? in : tile;
    out[threadIdx.x] = pointer[threadIdx.x];
}
""".replace("ROWS", "\n".join(f"out[{64 * i} + threadIdx.x] = {text};" for i, text in enumerate(COLLECTIVES)))


@pytest.fixture(scope="module", params=[80, 120])
def bench(request):
    return Bench(SOURCE, request.param)


def ints(count):
    return torch.zeros(count, dtype=torch.int32)


def test_collectives(bench):
    results = bench.run("collectives", 1, 64, torch.zeros(len(COLLECTIVES), 2, 32, dtype=torch.int64), X)
    for result, (text, expected) in zip(results, COLLECTIVES.items(), strict=True):
        assert (result == expected).all(), text


def test_atomics(bench):
    zeros = ints(7), torch.zeros(1), torch.zeros(2).half(), torch.zeros(2).bfloat16()
    tensors = [bench.device.upload(tensor) for tensor in zeros]
    bench.launch("atomics", 2, 64, *tensors)
    expected = [[43, 43, 42, -122, 127, 8, 256], [4064], [128, -256], [64, 128]]
    assert [tensor.tolist() for tensor in tensors] == expected


def test_blocks_may_wait_for_each_other(bench):
    turn, order = bench.device.upload(ints(1)), bench.device.upload(ints(5))
    bench.launch("wait_for_the_next_block", 5, 64, turn, order)
    assert order.tolist() == [4, 3, 2, 1, 0]


def test_three_dimensions_and_a_partial_warp(bench):
    out = bench.run("indices", (2, 3, 2), (5, 3, 3), ints(12 * 45))
    assert out.tolist() == [100 * block + thread % 32 for block in range(12) for thread in range(45)]


def test_reverse_order_exposes_a_race_between_blocks(bench, monkeypatch):
    assert bench.run("last_block_wins", 3, 1, ints(1)) == 2
    monkeypatch.setattr(bench.device, "reverse", True)
    assert bench.run("last_block_wins", 3, 1, ints(1)) == 0


def test_mma_m16n8k8(bench):
    a, b, c = torch.randn(16, 8).half(), torch.randn(8, 8).half(), torch.randn(16, 8)
    torch.testing.assert_close(bench.run("small_mma", 1, 32, c, a, b), a.float() @ b.float().T + c)


def test_one_load_from_two_spaces(bench):
    out = bench.run("either_space", 1, 32, ints(32), LANE.int())
    assert out.tolist() == [lane if lane % 2 else -lane for lane in range(32)]
