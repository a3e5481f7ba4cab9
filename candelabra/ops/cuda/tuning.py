"""The choices that only a real card can settle. `scripts/gpu_check` times a decode step with others."""

from typing import NamedTuple


class Tuning(NamedTuple):
    # A decode product with fewer blocks than this for each multiprocessor splits K among more blocks.
    fill: float = 1
    # In steps of up to this many tokens, the router's blocks make the norm themselves, which saves a launch.
    folded_tokens: int = 4
    # Attention takes another block for each so many pages of context: a multiple of 4.
    split_pages: int = 8
    # One long sequence gives each multiprocessor this many blocks of attention. Two fit, and hide each
    # other's waits, but leave twice as much to merge.
    attention_fill: int = 1
    # Whether attention's splits are merged by a launch of their own even without drafts. No bit changes.
    attention_merges_apart: bool = False
    # Attention's grid stops growing at this many blocks a multiprocessor, as idle ones cost time too.
    attention_waves: int = 8
    # The most tokens, a real one and its drafts, that share a read of the KV cache. Each takes shared memory.
    attention_tokens: int = 5
