"""Compile a model's kernels for an H100 from nothing, and count their machine code. It needs no GPU.

    python -m benchmarks.gpu.kernel_report FOLDER_WITH_A_CONFIG_OR_GGUF_FILE

Fails if machine code touches memory before its wait for the kernel before.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from candelabra.daemon.memory.planner import Planner
from candelabra.daemon.platforms.gpu import GpuPlatform
from candelabra.models.config import read_config
from candelabra.models.weights.shapes import read_shapes
from candelabra.ops.cuda.compiler import compile_variant
from candelabra.ops.cuda.driver import AbsentGpu
from candelabra.ops.cuda.launcher import Kernel
from candelabra.settings import Settings
from testkit import sass

ARCH = 90


def kernels_of(folder: Path) -> list[Kernel]:
    """Those that a server with default settings compiles."""
    settings, config = Settings(model="", cpu=False), read_config(folder)
    platform = GpuPlatform(settings, 0, AbsentGpu(ARCH, multiprocessors=132, size=80 << 30))
    stand_in = Planner(platform, config, read_shapes(folder, config)).plan(settings, 0).footprint.runner
    return sorted(set(stand_in.ops.launch.collected), key=str)


def main() -> int:
    kernels = kernels_of(Path(sys.argv[1]))
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        started = time.process_time()
        binaries = {variant: compile_variant(variant, ARCH) for variant in {each.variant for each in kernels}}
        seconds = time.process_time() - started
    faults = []
    print("| kernel | registers | spilled | loop | mmas | instructions for each |\n" + "| --- " * 6 + "|")
    for kernel in kernels:
        binary = binaries[kernel.variant]
        code, usage = sass.disassemble(binary.cubin, kernel.name), binary.usage()[kernel.name]
        faults += [f"{kernel} has `{text}` before its wait" for text in sass.early_accesses(code)]
        if kernel.name.endswith("_matmul"):
            loop = sass.mma_loop(code)
            figures = len(loop), sass.count_mmas(loop), f"{len(loop) / sass.count_mmas(loop):.2f}"
            print("|", " | ".join(map(str, (kernel.variant, usage.registers, usage.spilled, *figures))), "|")
    print(f"\n{len(binaries)} variants compile in {seconds:.1f} CPU seconds. These are counts, not speeds.")
    print(*faults, sep="\n", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
