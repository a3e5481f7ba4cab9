"""What the parts of the GPU check share: the card or the emulator, a clock, and the report."""

import json
import sys
import time

import torch

from candelabra.daemon.gpu import GpuPlatform, open_gpu
from candelabra.errors import CandelabraError
from candelabra.settings import Settings

REHEARSING = "--rehearse" in sys.argv
LEAST_TIME = 0.05  # seconds that one measurement lasts


def open_platform(rank=0, ranks=1):
    settings = Settings(model="", cpu=False, devices=tuple(range(ranks)))
    if REHEARSING:
        from tests.daemon.emulated import EmulatedPlatform

        platform = EmulatedPlatform(settings, rank)
        torch.set_num_threads(1)
        return platform
    try:
        return GpuPlatform(settings, rank, open_gpu(rank))
    except CandelabraError as error:
        sys.exit(str(error))


def seconds(step, repeats=None):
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
    count = repeats or max(1, int(LEAST_TIME / mean(1)))
    return min(mean(count) for _ in range(3))


def wait():
    if not REHEARSING:
        torch.cuda.synchronize()


def show_time(duration):
    return f"{duration * 1e3:.2f} ms" if duration >= 1e-3 else f"{duration * 1e6:.1f} us"


def report(what, result, cells=None):
    """At once, so that a part that is cut off keeps the rows it has."""
    with open(sys.argv[1], "a") as file:
        print(json.dumps({"what": what, "result": result} | (cells or {})), file=file)


def verdict(passed):
    return "passed" if passed else "FAILED"
