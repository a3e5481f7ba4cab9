"""A rank's KV pages and state slots."""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from candelabra.ops.interface import Ops


@dataclass(frozen=True)
class Entry:
    """What one layer keeps for one page, or for one slot."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    paged: bool

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Cache:
    """Layers with equal entries share one pool [layers, pages or slots, ...], so that a copy is one call."""

    def __init__(self, ops: Ops, layers: list[list[Entry]], pages: int, slots: int) -> None:
        entries = [entry for layer in layers for entry in layer]
        self._pools = {
            entry: ops.empty(
                [entries.count(entry), 1 + (pages if entry.paged else slots), *entry.shape], entry.dtype
            )
            for entry in dict.fromkeys(entries)
        }
        unclaimed = {entry: iter(pool) for entry, pool in self._pools.items()}
        self.layers: list[list[Tensor]] = [[next(unclaimed[entry]) for entry in layer] for layer in layers]
        self.nbytes = sum(pool.nbytes for pool in self._pools.values())

    def copy(self, pairs: list[tuple[int, int]], paged: bool) -> None:
        for source, target in pairs:
            for entry, pool in self._pools.items():
                if entry.paged == paged:
                    pool[:, target] = pool[:, source]


def entry_bytes(layers: list[list[Entry]], paged: bool) -> int:
    """The size of one page, or of one slot, over all layers."""
    return sum(entry.nbytes for layer in layers for entry in layer if entry.paged == paged)
