"""The host's share of the self-check: making inputs, the reference, launching and comparing.

Run it on a virtual card without values, where the card's own share takes no time and every output is wrong:

    scripts/virtual_card run --multiprocessors 132 --memory 80GiB -- \\
        python -m benchmarks.gpu.self_check_cost FOLDER_WITH_A_CONFIG...
"""

import sys
import time
from pathlib import Path

from candelabra.daemon.memory.planner import Planner
from candelabra.daemon.platforms.gpu import GpuPlatform
from candelabra.daemon.platforms.libraries import open_gpu
from candelabra.models.config import read_config
from candelabra.models.weights.shapes import read_shapes
from candelabra.ops.cuda.self_check import comparison, verdict
from candelabra.settings import Settings


def main() -> None:
    error = comparison._error
    comparison._error = lambda got, wanted: min(error(got, wanted), 0)  # so that the check goes on
    verdict.VerdictFile.write = lambda *_: None  # and is never believed
    for folder in map(Path, sys.argv[1:]):
        settings, config = Settings(model=str(folder), cpu=False), read_config(folder)
        platform = GpuPlatform(settings, 0, open_gpu(0))
        rehearsed = Planner(platform, config, read_shapes(folder, config)).plan(settings, 0).footprint.runner
        platform.prepare(rehearsed)
        started = time.perf_counter()
        platform.check_kernels(rehearsed, anew=True)
        print(
            f"{folder.name}: {len(platform.verdict.kernels)} kernels, {time.perf_counter() - started:.1f} s"
        )


if __name__ == "__main__":
    main()
