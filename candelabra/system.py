"""Every call and path that only some operating systems have, so that a port changes this file alone.

What is here serves Linux and WSL2.
"""

import asyncio
import contextlib
import ctypes
import mmap
import os
import resource
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypedDict

# Processes and signals

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>


class SpawnOptions(TypedDict):
    start_new_session: bool


# For `subprocess`. Ctrl-C does not reach such a child, and `kill_process_group` can end it with its children.
OWN_PROCESS_GROUP = SpawnOptions(start_new_session=True)


def kill_process_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def on_stop_signal(callback: Callable[[], None]) -> None:
    """Call back on the running event loop, at each Ctrl-C or SIGTERM."""
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, callback)


def ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def resume_when_parent_ends() -> None:
    """A process that has been stopped must run again to see that its parent is gone."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGCONT)


def describe_exit(code: int) -> str:
    """Words for a child's `returncode`, which is negative if a signal ended it."""
    if code >= 0:
        return f"exited with status {code}"
    if code == -signal.SIGKILL:
        return "was ended by SIGKILL (which the system sends when it runs out of memory)"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"


# What this process may use

CGROUP = Path("/sys/fs/cgroup")


def raise_open_file_limit(wanted: int) -> int:
    """Raise it as far towards `wanted` as the hard limit allows, and return the limit that then holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < wanted:
        soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft


def allowed_cpus() -> int | None:
    """How many logical CPUs this process may run on. None where the system does not say."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None


def cpu_quota() -> int | None:
    """The CPU time that a container may use, in whole cores. None without a limit."""
    match _cgroup_numbers("cpu.max"):
        case [quota, period]:
            return quota // period
    return None


def memory_below_limit() -> int | None:
    """The bytes that a container may still take. None without a limit."""
    limit, usage = _cgroup_numbers("memory.max"), _cgroup_numbers("memory.stat")
    # The first figure is anonymous memory. Cached files count against the limit too, but they give way.
    return limit[0] - usage[0] if limit and usage else None


def _cgroup_numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in (CGROUP / name).read_text().split() if word.isdigit()]
    except OSError:
        return []


# Mapped memory


def map_private_memory(size: int) -> mmap.mmap:
    """Zeroed memory that belongs to no file. A page costs nothing until it is touched."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):  # only a hint, which not every kernel takes
        memory.madvise(mmap.MADV_HUGEPAGE)


def release_pages(mapped_file: mmap.mmap) -> None:
    """The pages read so far stop counting as this process's memory. They are read again when touched."""
    mapped_file.madvise(mmap.MADV_DONTNEED)


def return_large_buffers() -> None:
    """Have the C library give a large buffer back to the system as soon as it is freed.

    glibc would keep those of up to 32 MiB, in a heap for each thread. Request bodies and photos are of that
    size, so each burst of them would leave the process larger.
    """
    m_trim_threshold, m_mmap_threshold = -1, -3  # from <malloc.h>
    with contextlib.suppress(AttributeError):  # other libraries have no such setting
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(m_mmap_threshold, 4 << 20)
        mallopt(m_trim_threshold, 8 << 20)  # or it stays at 128 KiB, and smaller buffers come and go too


def reserve_space(file: IO[bytes], size: int) -> None:
    """Raise OSError now if there is no room. A write to a mapped file would end the process with SIGBUS."""
    os.posix_fallocate(file.fileno(), 0, size)


# Between the processes of one machine

SHARED_MEMORY = "/dev/shm"
LOOPBACK_INTERFACE = "lo"


def make_private_directory() -> Path:
    """Only its owner can enter it. It lies in memory if possible, at a path short enough for a socket."""
    parent = next((place for place in (SHARED_MEMORY, "/tmp") if os.access(place, os.W_OK)), None)
    return Path(tempfile.mkdtemp(prefix="candelabra-", dir=parent))


def free_shared_memory() -> int:
    return shutil.disk_usage(SHARED_MEMORY).free


def local_socket_address(path: Path) -> str:
    """For ZeroMQ."""
    return f"ipc://{path}"


# Libraries and NVIDIA's driver

LIBRARY_SUFFIX = ".so"
CUDA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


def has_gpu_driver() -> bool:
    return Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()  # Linux, WSL2


def gpu_driver_release() -> str | None:
    """The line in which the driver states its version. WSL2 has none."""
    file = Path("/proc/driver/nvidia/version")
    return file.read_text().partition("\n")[0] if file.exists() else None
