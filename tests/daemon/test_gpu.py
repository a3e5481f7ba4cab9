"""A GPU rank's start-up, on the emulator and with cards that are only described."""

import sys
from types import SimpleNamespace

import pytest
import torch

from candelabra.comm.messages import Launch
from candelabra.daemon import gpu, startup
from candelabra.daemon.status import Status
from candelabra.errors import CandelabraError
from candelabra.models.decoder import Decoder
from candelabra.ops.cuda import driver
from candelabra.ops.cuda.driver import Card
from candelabra.settings import Settings
from tests.daemon.emulated import EmulatedCard, EmulatedPlatform
from testkit.emulator import EmulatorError
from tests.models import small

T4, V100 = Card("T4", 75, (13, 0)), Card("V100", 70, (13, 0))


@pytest.fixture
def machine(monkeypatch):
    def install(card, torch_cuda, cupy_cuda):
        monkeypatch.setattr(gpu, "find_card", lambda index: card)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        cupy = cupy_cuda and SimpleNamespace(get_build_version=lambda: cupy_cuda)
        monkeypatch.setitem(sys.modules, "cupy.cuda.driver", cupy)
        monkeypatch.setattr(gpu, "Gpu", lambda index: "opened")

    return install


@pytest.mark.parametrize(
    "card, torch_cuda, cupy_cuda, message",
    [
        (Card("P40", 61, (12, 4)), "12.6", 12090, r"needs sm_70 or newer.*use another card"),
        (Card("T4", 75, (11, 8)), "12.6", 12090, r"driver 525 .*update the driver"),
        (Card("T4", 75, (12, 4)), "13.0", 13000, r"needs driver 580 .*torch built for CUDA 12.*\[cuda12\]"),
        (T4, None, 13000, r"built without CUDA: .*\[cuda13\]; or run with --cpu"),
        (V100, None, 13000, r"built without CUDA: .*\[cuda12\]"),
        (V100, "13.0", 13000, r"cannot compile for sm_70.*`cuda12` extra"),
        (T4, "12.6", None, r"CuPy cannot be imported.*\[cuda12\]"),
        (T4, "13.0", 12090, r"CuPy for CUDA 12: uninstall cupy-cuda12x.*\[cuda13\]"),
    ],
)
def test_a_mismatch_names_the_card_the_need_and_the_remedy(machine, card, torch_cuda, cupy_cuda, message):
    machine(card, torch_cuda, cupy_cuda)
    about = rf"GPU 3 \({card.name}, sm_{card.arch}, driver for CUDA {card.driver[0]}\.{card.driver[1]}\)"
    with pytest.raises(CandelabraError, match=f"^{about}: .*{message}"):
        gpu.open_gpu(3)


@pytest.mark.parametrize("installed", [(T4, "13.0", 13000), (V100, "12.6", 12090)])
def test_versions_that_agree_pass(machine, installed):
    machine(*installed)
    assert gpu.open_gpu(0) == "opened"


def test_without_a_driver_the_cpu_is_offered(monkeypatch):
    def missing(name):
        raise OSError(name)

    monkeypatch.setattr(driver.ctypes, "CDLL", missing)
    with pytest.raises(CandelabraError, match=r"needs an NVIDIA driver.*--cpu"):
        gpu.open_gpu(0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return small.plain(tmp_path_factory.mktemp("llama"), "llama", num_hidden_layers=1).folder


@pytest.fixture
def start(llama, monkeypatch, tmp_path):
    def run(card, status=None, **changes):
        limits = {"max_num_seqs": 2, "max_num_batched_tokens": 4} | changes
        settings = Settings(model=str(llama), cpu=False, **limits)
        monkeypatch.setattr(startup, "open_platform", lambda launch: EmulatedPlatform(settings, 0, card))
        monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
        return startup.start(Launch(settings, 0, str(tmp_path)), status or Status())

    return run


def test_the_cache_takes_what_the_utilization_leaves(start):
    card = EmulatedCard(size=2 * gpu.RESERVE + (8 << 20))
    runner, ready = start(card, gpu_memory_utilization=0.5, max_num_seqs=4)
    assert ready.capacity.max_model_len == 1024
    page = runner.cache.nbytes / (1 + ready.capacity.pages)
    spare = card.size // 2 - gpu.RESERVE - card.taken()
    assert 0 <= spare <= 2 * page


def test_kernels_load_before_weights_and_never_after_ready(start):
    card, status, phases = EmulatedCard(), Status(), set()
    load = card.load
    card.load = lambda *kernel: phases.add(status.phase) or load(*kernel)
    runner, _ = start(card, status)
    assert phases == {"preparing"}
    with pytest.raises(CandelabraError, match="nothing compiles later"):
        runner.ops.launch("rows.cu", "gather", {"BF16": False, "ROUNDS": 9}, 1, 1)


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
        start(EmulatedCard())
