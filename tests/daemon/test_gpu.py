"""A GPU rank's start-up, on the emulator."""

import threading
from unittest.mock import MagicMock

import pytest
import torch

from candelabra.comm.messages import Launch
from candelabra.daemon import startup
from candelabra.daemon.platforms import gpu
from candelabra.daemon.status import Status
from candelabra.errors import CandelabraError
from candelabra.models.decoder import Decoder
from candelabra.ops.cuda.driver import AbsentGpu
from candelabra.settings import Settings
from testkit.emulator import EmulatorError
from testkit.server.emulated_platform import EmulatedCard, EmulatedPlatform
from testkit.small_models import small

pytestmark = pytest.mark.usefixtures("one_core")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return small.plain(tmp_path_factory.mktemp("llama"), "llama", num_hidden_layers=1).folder


@pytest.fixture
def start(llama, monkeypatch, tmp_path):
    def run(card, status=None, **changes):
        limits = {"max_num_seqs": 2, "max_num_batched_tokens": 4} | changes
        settings = Settings(model=str(llama), cpu=False, **limits)
        monkeypatch.setattr(startup, "open_platform", lambda launch: EmulatedPlatform(settings, 0, card))
        return startup.start(Launch(settings, 0, str(tmp_path)), status or Status())

    return run


def test_the_cache_takes_what_the_utilization_leaves(start):
    card = EmulatedCard(size=2 * gpu.RESERVE + (8 << 20))
    runner, ready = start(card, gpu_memory_utilization=0.5, max_num_seqs=8, max_num_batched_tokens=8)
    assert ready.capacity.max_model_len == 1024
    page = runner.cache.nbytes / (1 + ready.capacity.pages)
    spare = card.size // 2 - gpu.RESERVE - card.taken()
    assert 0 <= spare <= 2 * page


@pytest.mark.parametrize(("size", "phase"), [(2 << 30, "preparing"), (9 << 30, "warming up")])
def test_kernels_are_checked_before_weights_that_would_leave_no_room_and_never_load_after_ready(
    start, size, phase
):
    card, status, phases = EmulatedCard(size=size), Status(), set()
    load = card.load
    card.load = lambda *kernel: phases.add(status.phase) or load(*kernel)
    runner, _ = start(card, status, gpu_memory_utilization=1)
    assert phases == {phase}
    with pytest.raises(CandelabraError, match="nothing compiles later"):
        runner.ops.launch("rows.cu", "gather", {"BF16": False, "ROUNDS": 9}, 1, 1)


def test_kernels_compile_while_the_weights_load(start, monkeypatch):
    loading, build = threading.Event(), Decoder.__init__

    def noting(model, load, *rest):
        build(model, load, *rest)
        if load.ops.device.type != "meta":
            loading.set()

    waited = []
    monkeypatch.setattr(Decoder, "__init__", noting)
    monkeypatch.setattr(gpu, "compile_variants", lambda *_: waited.append(loading.wait(30)))
    start(EmulatedCard(size=16 << 30), self_check=False)
    assert waited == [True]


def test_a_model_that_does_not_fit_is_refused_unread(start):
    card, status = EmulatedCard(size=gpu.RESERVE), Status()
    with pytest.raises(CandelabraError, match=r"needs .* MiB is free on emulated sm_90"):
        start(card, status)
    assert status.phase == "preparing"
    assert status.heartbeat().loaded == 0


FAULTS = {
    "allocates": lambda model, x: model.ops.empty([4], torch.float32),
    "synchronises": lambda model, x: x[0, 0].item(),
    "reads a tensor back": lambda model, x: x.tolist(),
    "not in the memory": lambda model, x: model.ops.gather(x, x, ON_THE_HOST),
}
ON_THE_HOST = torch.zeros(4, dtype=torch.int32)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_step_that_a_graph_could_not_replay_stops_the_start(start, monkeypatch, fault):
    forward = Decoder.forward

    def faulty(model, x, *rest):
        forward(model, x, *rest)
        if model.ops.is_recording:
            FAULTS[fault](model, x)

    monkeypatch.setattr(Decoder, "forward", faulty)
    with pytest.raises((EmulatorError, CandelabraError), match=fault):
        start(EmulatedCard(), self_check=False)


def test_the_cache_leaves_room_for_the_towers_scratch_which_the_driver_shows_as_free():
    settings, runner = Settings(model="", cpu=False), MagicMock(largest_step=[4])
    platform = gpu.GpuPlatform(settings, 0, AbsentGpu(86, size=10 << 30))
    runner.model.tower.scratch_bytes, before = 100 << 20, platform.room(settings)
    platform.dry_run(runner)
    assert before - platform.room(settings) == 100 << 20
