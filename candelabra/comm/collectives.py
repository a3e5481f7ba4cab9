"""How ranks combine their tensors. Like ops, collectives can be recorded."""

from typing import Protocol

from torch import Tensor


class Collectives(Protocol):
    rank: int
    size: int

    def all_reduce(self, x: Tensor) -> None:
        """Every rank's x becomes the sum of them all."""

    def all_gather(self, x: Tensor) -> None:
        """x is [size, ...]. Every rank's x[r] becomes rank r's."""


class Alone:
    """Collectives that do nothing: for a single rank, and for a rank that only makes a dry run."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def all_reduce(self, x: Tensor) -> None:
        pass

    def all_gather(self, x: Tensor) -> None:
        pass
