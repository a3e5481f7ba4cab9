"""A recorded step behaves as a CUDA graph does."""

import pytest
import torch

from candelabra.errors import CandelabraError
from testkit.emulator import EmulatorError
from tests.emulator.bench import Bench


@pytest.fixture(scope="module")
def bench():
    return Bench("KERNEL add(float* x, float step) { x[blockIdx.x] += step; }")


@pytest.fixture(params=[False, True], ids=["plain", "inference mode"])
def x(bench, request):
    with torch.inference_mode(request.param):
        yield bench.device.upload(torch.zeros(4))


def test_replay_freezes_pointers_scalars_and_grids_but_not_contents(bench, x):
    now = {"start": 1, "step": 1.0, "blocks": 2}

    def step():
        bench.launch(
            "add", now["blocks"], 1, x.view(2, 2).reshape(4).contiguous()[now["start"] :], now["step"]
        )

    replay = bench.device.record(step)
    assert x.tolist() == [0, 0, 0, 0]
    now.update(start=0, step=5.0, blocks=4)
    replay()
    x *= 10
    replay()
    assert x.tolist() == [0, 11, 11, 0]


def test_a_host_callback_runs_in_order_at_each_replay(bench, x):
    def step():
        bench.launch("add", 1, 1, x, 1.0)
        bench.device.enqueue(lambda: x.mul_(2))
        bench.launch("add", 1, 1, x, 3.0)

    replay = bench.device.record(step)
    replay()
    replay()
    assert x[0] == ((0 + 1) * 2 + 3 + 1) * 2 + 3


FORBIDDEN = {
    "allocates": lambda x: torch.empty(1),
    "makes a constant": lambda x: torch.tensor([1.0]),
    "computes in place": lambda x: x.add_(1),
    "copies to be contiguous": lambda x: x[::2].contiguous(),
    "copies to reshape": lambda x: x.view(2, 2).T.reshape(4),
    "casts": lambda x: x.to(torch.half),
    "reads a number": lambda x: x[0].item(),
    "branches on a tensor": lambda x: bool(x[0]),
    "reads a list": lambda x: x.tolist(),
    "moves to the host": lambda x: x.cpu(),
}


@pytest.mark.parametrize("sin", FORBIDDEN)
def test_recording_refuses_a_step_that(bench, x, sin):
    with pytest.raises(EmulatorError, match="a recorded step"):
        bench.device.record(lambda: FORBIDDEN[sin](x))
    bench.launch("add", 1, 1, x, 1.0)
    assert x[0] == 1  # the failed recording is over


def test_recording_refuses_a_host_tensor(bench, x):
    host = x.clone()
    with pytest.raises(CandelabraError, match="is not in the memory of emulated sm_86"):
        bench.device.record(lambda: bench.launch("add", 1, 1, host, 1.0))


def test_a_recording_does_not_keep_its_tensors_alive(bench):
    buffers = [bench.device.upload(torch.zeros(1))]
    replay = bench.device.record(lambda: bench.launch("add", 1, 1, buffers[0], 1.0))
    replay()
    buffers[0] = bench.device.upload(torch.zeros(2))
    with pytest.raises(EmulatorError, match="freed after recording"):
        replay()
