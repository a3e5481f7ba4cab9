"""The cores and the memory that this process may use, which in a container are not the machine's."""

import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Physical cores: a second thread on one adds no memory bandwidth and no multipliers."""
    logical = psutil.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = min(allowed, psutil.cpu_count(logical=False) or logical)
    quota = _numbers("cpu.max")
    return max(1, min(cores, quota[0] // quota[1])) if len(quota) == 2 else cores


def free_memory() -> int:
    free = psutil.virtual_memory().available
    limit, usage = _numbers("memory.max"), _numbers("memory.stat")
    # The first figure is anonymous memory. Cached files count against the limit too, but they give way.
    return min(free, limit[0] - usage[0]) if limit and usage else free


def _numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in (CGROUP / name).read_text().split() if word.isdigit()]
    except OSError:
        return []
