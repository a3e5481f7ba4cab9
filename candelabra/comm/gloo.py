"""Collectives on host tensors through torch, for backends that have none of their own."""

from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FileStore


class Gloo:
    def __init__(self, directory: Path, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        gloo: Any = dist.ProcessGroupGloo  # its type stub lacks most of it
        options = gloo._Options()
        # Left to itself, Gloo listens on the address of the machine's name.
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        self._group = gloo(FileStore(str(directory / "gloo"), -1), rank, size, options)

    def all_reduce(self, x: Tensor) -> None:
        self._group.allreduce([x]).wait()

    def all_gather(self, x: Tensor) -> None:
        self._group.allgather([list(x)], [x[self.rank].clone()]).wait()
