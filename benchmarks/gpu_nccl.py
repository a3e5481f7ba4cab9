"""The collectives on every card of the machine, launched one by one and from a graph."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu_bench import REHEARSING, open_platform, report, seconds, show_time, verdict

WIDTH = 2048  # one token of the 35B model
IN_A_STEP = 80  # all-reduces


def run_rank(rank, ranks, directory):
    platform = open_platform(rank, ranks)
    ops, group = platform.ops, platform.connect(directory)
    x, parts = ops.empty([WIDTH], ops.dtype), ops.empty([ranks, WIDTH], torch.float32)

    def step():
        group.all_reduce(x)
        group.all_gather(parts)

    def is_right(program, base):
        x.fill_(base + rank)
        parts.zero_()[rank].fill_(base + rank)
        program()
        wanted = base + torch.arange(ranks)
        return (x.cpu() == wanted.sum()).all() and (parts.cpu() == wanted[:, None]).all()

    def reductions():
        for _ in range(IN_A_STEP):
            group.all_reduce(x)

    eager, replay = is_right(step, 1), ops.record(step)
    passed = all([eager, is_right(replay, 2), is_right(replay, 5)])
    x.zero_()
    duration = seconds(ops.record(reductions), repeats=20) / IN_A_STEP  # all ranks must run it equally often
    report(f"rank {rank} of {ranks}: all-reduce and all-gather, eager and replayed", verdict(passed))
    if ranks == 1:
        report("traffic between cards, as there is only one", "skipped")
    elif rank == 0:
        report(f"all-reduce of {x.nbytes} bytes", "timed", {"time": show_time(duration)})
    os._exit(0)  # a communicator cannot be destroyed while a graph holds it


def main():
    ranks = 2 if REHEARSING else max(1, torch.cuda.device_count())
    with tempfile.TemporaryDirectory() as directory:
        spawn = multiprocessing.get_context("spawn").Process
        processes = [spawn(target=run_rank, args=(rank, ranks, Path(directory))) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
