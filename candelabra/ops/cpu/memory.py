"""Memory in huge pages where the system grants them: a step streams through every weight, and with small
pages it would stall on a page-table walk every 4 KB."""

import torch
from torch import Tensor

from candelabra import system
from candelabra.arithmetic import ceil_div

BLOCK = 256 << 20  # address space only; a page costs memory once it is touched
LINE = 64


class Arena:
    """Hands out pieces of large blocks. A block is freed with the last tensor in it."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:  # [size] uint8
        if size > BLOCK // 4:
            return _map(size)
        if size > len(self._rest):
            self._rest = _map(BLOCK)
        piece, self._rest = self._rest[:size], self._rest[ceil_div(size, LINE) * LINE :]
        return piece


def _map(size: int) -> Tensor:
    block = system.map_private_memory(size)
    system.prefer_huge_pages(block)
    return torch.frombuffer(block, dtype=torch.uint8)
