"""What the GPU check's profile runs on: the card or the emulator, and a clock."""

import sys
import time

import torch

from candelabra.daemon.platforms.gpu import GpuPlatform
from candelabra.daemon.platforms.libraries import open_gpu
from candelabra.errors import CandelabraError
from candelabra.settings import Settings

REHEARSING = "--rehearse" in sys.argv
LEAST_TIME = 0.05  # seconds that one measurement lasts


def open_platform():
    settings = Settings(model="", cpu=False)
    if REHEARSING:
        from testkit.server.emulated_platform import EmulatedPlatform

        platform = EmulatedPlatform(settings, 0)
        torch.set_num_threads(1)
        return platform
    try:
        return GpuPlatform(settings, 0, open_gpu(0))
    except CandelabraError as error:
        sys.exit(str(error))


def seconds(step):
    """For one run of `step`, in the best of three rounds."""

    def mean(count):
        wait()
        started = time.perf_counter()
        for _ in range(count):
            step()
        wait()
        return (time.perf_counter() - started) / count

    first = mean(1)
    if REHEARSING:
        return first
    count = max(1, int(LEAST_TIME / mean(1)))
    return min(mean(count) for _ in range(3))


def wait():
    if not REHEARSING:
        torch.cuda.synchronize()
