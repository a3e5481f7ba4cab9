"""A rank on an NVIDIA card."""

from weakref import WeakKeyDictionary

import torch

from candelabra.comm.channel import Rendezvous
from candelabra.comm.collectives import Collectives
from candelabra.comm.nccl import Nccl
from candelabra.daemon import host
from candelabra.daemon.runner import Runner
from candelabra.errors import CandelabraError
from candelabra.ops.cuda.backend import CudaOps
from candelabra.ops.cuda.compiler import compile_variants
from candelabra.ops.cuda.driver import AbsentGpu, Card, Device, Gpu, find_card
from candelabra.ops.cuda.launcher import Kernel
from candelabra.ops.cuda.nvrtc import find_nvrtc
from candelabra.ops.interface import Ops, Program
from candelabra.settings import Settings
from candelabra.units import show_size

OLDEST_ARCH = 70
DRIVERS = {12: 525, 13: 580}  # the oldest driver for each major version of CUDA
# Allowances for memory that cannot be measured at the time when it must be planned for.
CONTEXT = 512 << 20  # the driver's own, for each process
NCCL = 384 << 20
RESERVE = 256 << 20  # graphs, and what libraries load on first use


def open_gpu(index: int) -> Gpu:
    card = find_card(index)
    what = f"GPU {index} ({card.name}, sm_{card.arch}, driver for CUDA {card.driver[0]}.{card.driver[1]})"
    try:
        _check_versions(card)
        return Gpu(index)
    except CandelabraError as error:
        raise CandelabraError(f"{what}: {error}") from None
    except RuntimeError as error:
        raise CandelabraError(
            f"{what}: torch {torch.__version__} cannot use it ({str(error).splitlines()[0]}). Check in "
            f"`nvidia-smi` that it has free memory, and that this torch is built for sm_{card.arch}"
        ) from None


def _check_versions(card: Card) -> None:
    if card.arch < OLDEST_ARCH or card.driver[0] < min(DRIVERS):
        remedy = "use another card" if card.arch < OLDEST_ARCH else "update the driver"
        raise CandelabraError(
            f"Candelabra needs sm_{OLDEST_ARCH} or newer, and driver {DRIVERS[min(DRIVERS)]} (CUDA 12) or "
            f"newer: {remedy}, or run with --cpu"
        )
    best = 13 if card.driver[0] >= 13 and card.arch > 72 else 12  # CUDA 13 dropped Volta
    remedy = f"install a torch built for CUDA {best}, then candelabra[cuda{best}]"
    if not torch.version.cuda:
        raise CandelabraError(f"torch {torch.__version__} is built without CUDA: {remedy}; or run with --cpu")
    cuda = int(torch.version.cuda.split(".")[0])
    if cuda > card.driver[0]:
        driver = f"driver {DRIVERS[cuda]} or newer" if cuda in DRIVERS else "a newer driver"
        raise CandelabraError(f"torch is built for CUDA {cuda}, which needs {driver}: update it, or {remedy}")
    find_nvrtc(card.arch, cuda)
    try:
        from cupy.cuda.driver import get_build_version
    except ImportError as error:
        raise CandelabraError(f"CuPy cannot be imported ({error}): install candelabra[cuda{cuda}]") from None
    if (built := get_build_version() // 1000) != cuda:
        raise CandelabraError(
            f"torch is built for CUDA {cuda} and CuPy for CUDA {built}: "
            f"uninstall cupy-cuda{built}x, then install candelabra[cuda{cuda}]"
        )


class GpuPlatform:
    max_num_seqs = 128
    max_num_batched_tokens = 4096
    cache_share = 1.0

    def __init__(self, settings: Settings, rank: int, gpu: Device) -> None:
        self._settings, self._rank, self._gpu = settings, rank, gpu
        torch.set_num_threads(max(1, host.usable_cores() // len(settings.devices)))  # for loading
        self._free_at_first = gpu.memory()[0]
        self._connected = False
        self._borrowed = 0  # what torch takes only during a step, and so no measurement shows
        self._kernels: WeakKeyDictionary[Ops, list[Kernel]] = WeakKeyDictionary()  # that stand-ins launched
        self._cuda = CudaOps(gpu, settings.dtype and getattr(torch, settings.dtype), settings.cuda_graph)
        self.ops: Ops = self._cuda
        self.notices: list[str] = []

    def connect(self, place: Rendezvous) -> Collectives:
        self._connected = True
        group = self._collectives(place)
        # NCCL does not compare the ranks' types: it would add the bits of one as if they were the other's.
        own = [self.ops.dtype == dtype for dtype in (torch.float16, torch.bfloat16)]
        votes = self.ops.upload(torch.tensor(own, dtype=torch.float32))
        group.all_reduce(votes)
        if all(0 < count < group.size for count in votes.tolist()):
            raise CandelabraError(
                "some of these cards compute in bfloat16, and those before sm_80 cannot: give --dtype float16"
            )
        return group

    def _collectives(self, place: Rendezvous) -> Collectives:
        devices = self._settings.devices
        return Nccl(place, self._rank, len(devices), devices[self._rank])

    def room(self, settings: Settings) -> int:
        free, total = self._gpu.memory()
        if self._gpu.torch_device.type == "meta":
            free -= CONTEXT
        # The driver does not say which memory is whose, so ours is what has gone since this process came.
        ours = min(total - free, CONTEXT + self._free_at_first - free)
        coming = RESERVE + self._borrowed + NCCL * (len(settings.devices) > 1 and not self._connected)
        return min(free, int(total * settings.gpu_memory_utilization) - ours) - coming

    def describe_room(self, settings: Settings) -> str:
        free, total = self._gpu.memory()
        others = f", {show_size(total - free)} of it in use" if total - free > 2 * CONTEXT else ""
        return (
            f"on {self._gpu.name} ({show_size(total)}{others}) "
            f"under --gpu-memory-utilization {settings.gpu_memory_utilization}"
        )

    def stand_in(self) -> Ops:
        twin = AbsentGpu(self._gpu.arch, self._gpu.multiprocessors, self._gpu.shared_limit)
        twin.name = self._gpu.name
        ops = CudaOps(twin, self.ops.dtype)
        self._kernels[ops] = ops.launch.stay_dry()
        return ops

    def prepare(self, rehearsed: Runner, meet: Program) -> None:
        kernels = self._kernels[rehearsed.ops]
        # Each rank compiles a share, and then finds the rest on disk.
        variants = list(dict.fromkeys(kernel.variant for kernel in kernels))
        compile_variants(variants[self._rank :: len(self._settings.devices)], self._gpu.arch)
        meet()
        self._cuda.launch.load(kernels)

    def warm_up(self, runner: Runner) -> None:
        """For real, so that cuBLAS and NCCL take their memory too, and set up nothing during a capture."""
        most = sum(runner.largest_step)
        prompts = [
            [count] for count in sorted({min(count, most) for count in (*CudaOps.warm_up_tokens, most)})
        ]
        for lengths in runner.largest_step, *prompts:
            runner.rehearsal(lengths)()
        runner.rehearse_decoding(recorded=False)
        if runner.images and runner.model.tower and runner.ops.device.type != "meta":
            runner.images.rehearse()
            self._borrowed = runner.model.tower.scratch_bytes

    def finish(self, runner: Runner) -> None:
        self._cuda.launch.freeze()
        runner.rehearse_decoding(recorded=True)  # a graph's first replay uploads it
        self._gpu.memory()  # waits, so that a fault surfaces before "ready"
