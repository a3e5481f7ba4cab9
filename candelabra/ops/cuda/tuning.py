"""The choices that only a real card can settle. `scripts/gpu_check` times a decode step with others."""

from typing import NamedTuple


class Tuning(NamedTuple):
    # A decode product with fewer blocks than this for each multiprocessor splits K among more blocks.
    fill: float = 1
    # In steps of up to this many tokens, the router's blocks make the norm themselves, which saves a launch.
    folded_tokens: int = 4
    # Attention takes another block for each so many pages of context.
    split_pages: int = 8
