"""The choices that only a real card can settle. `scripts/gpu_check` times a decode step with each."""

from typing import NamedTuple


class Tuning(NamedTuple):
    fill: float = 1  # blocks a multiprocessor, below which a decode product splits K among more blocks
    folded_tokens: int = 4  # the most that the router's blocks normalise for themselves, one after another
    split_pages: int = 8  # of a context, for which attention takes another block


CANDIDATES = [
    Tuning(fill=0.9),  # blocks that split K pay a second trip to memory, which a few idle ones may not repay
    Tuning(fill=2),
    Tuning(folded_tokens=0),
    Tuning(split_pages=4),
    Tuning(split_pages=16),
]
