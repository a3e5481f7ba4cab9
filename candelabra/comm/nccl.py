"""Collectives between GPUs, through CuPy's binding. They go on torch's stream, so a graph can hold them."""

import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from candelabra.comm.channel import Rendezvous
from candelabra.errors import CandelabraError


class Nccl:
    def __init__(self, place: Rendezvous, rank: int, size: int, gpu: int) -> None:
        """`gpu` must be the thread's current device. Returns once all ranks have come."""
        self.rank, self.size, self._gpu = rank, size, gpu
        # Left to itself, NCCL listens on an interface of its choice, and on a fixed port for monitors.
        if interface := "lo" if isinstance(place, Path) else _interface_of(place.own_host):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        os.environ.setdefault("NCCL_RAS_ENABLE", "0")
        if not isinstance(place, Path):
            # Under Ray, NCCL's usual way to share host memory can fail with CUDA error 217 between cards
            # without peer access (NVIDIA/nccl#1838). This makes it use /dev/shm.
            os.environ.setdefault("NCCL_CUMEM_HOST_ENABLE", "0")
        nccl = self._nccl = _import_nccl()
        self._types = {
            torch.float32: nccl.NCCL_FLOAT32,
            torch.float16: nccl.NCCL_FLOAT16,
            torch.bfloat16: nccl.NCCL_BFLOAT16,
        }
        try:
            self._communicator = nccl.NcclCommunicator(size, _share_id(place, rank, nccl.get_unique_id), rank)
        except nccl.NcclError as error:
            raise self._failure(error) from None

    def all_reduce(self, x: Tensor) -> None:
        at, kind = x.data_ptr(), self._types[x.dtype]
        self._queue(self._communicator.allReduce, at, at, x.numel(), kind, self._nccl.NCCL_SUM)

    def all_gather(self, x: Tensor) -> None:
        # NCCL works in place when what a rank sends is its own part of the result.
        own = x[self.rank]
        gather = self._communicator.allGather
        self._queue(gather, own.data_ptr(), x.data_ptr(), own.nbytes, self._nccl.NCCL_UINT8)

    def _queue(self, collective: Callable[..., None], *arguments: int) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._gpu)  # capture switches it, so ask each time
        try:
            collective(*arguments, stream)
        except self._nccl.NcclError as error:  # NCCL connects two cards only when a collective needs them
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> CandelabraError:
        return CandelabraError(
            f"NCCL failed on GPU {self._gpu}: {error}. NCCL_DEBUG=INFO shows why. If a start in a container "
            "fails so, the usual cause is too little shared memory: try `--shm-size=1g`"
        )


def _share_id(place: Rendezvous, rank: int, make: Callable[[], bytes]) -> bytes:
    if not isinstance(place, Path):
        if rank == 0:
            place.put("nccl", make())
        return place.get("nccl")
    path = place / "nccl"
    if rank == 0:
        path.with_suffix(".new").write_bytes(make())
        path.with_suffix(".new").replace(path)  # the others never see half of it
    while not path.exists():
        time.sleep(0.005)
    return path.read_bytes()


def _interface_of(host: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if any(each.address == host for each in found)), None)


def _import_nccl() -> Any:
    with warnings.catch_warnings(action="ignore"):  # CuPy's advice would replace the library that torch needs
        from cupy.cuda import nccl
    if not nccl.available:
        raise CandelabraError(
            "several GPUs need NCCL, and CuPy cannot load libnccl.so.2. It comes with torch's CUDA builds "
            "for Linux: reinstall torch, or use one GPU"
        )
    return nccl
