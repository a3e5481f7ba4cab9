"""The choices that only a real card can settle. The defaults are the plain paths.

A start tries those that `daemon/tuning/options.py` lists. `scripts/gpu_check` also times attention's.
"""

from math import inf
from typing import NamedTuple


class Tuning(NamedTuple):
    # In a recorded step, a kernel may start before the last has ended: see kernels/overlap.cuh.
    overlap: bool = False
    # Each warp of a decode product first asks the L2 cache for this many bytes of its weights.
    warp_bytes: int = 0
    # A kernel that leaves memory idle asks for this many bytes of the next product's weights.
    upcoming_bytes: int = 0
    # In steps of up to this many tokens, a product's blocks make the norm before it, which saves a launch.
    folded_tokens: int = 0
    router_folded_tokens: int = 4  # the same before a mixture of experts, which has far fewer blocks
    # Whether attention's splits are merged by a launch of their own even without drafts.
    attention_merges_apart: bool = False
    # Attention's grid stops growing at this many blocks a multiprocessor, as idle ones cost time too.
    attention_waves: int = 8
    # The most tokens, a real one and its drafts, that share a read of the KV cache. Each takes shared memory.
    attention_tokens: int = 5

    # These change how sums round.
    # A decode product with fewer blocks than this for each multiprocessor splits K among more blocks.
    fill: float = 1
    # Attention takes another block for each so many pages of context: a multiple of 4.
    split_pages: int = 8
    # One long sequence gives each multiprocessor this many blocks of attention. Two fit, and hide each
    # other's waits, but leave twice as much to merge.
    attention_fill: int = 1
    # In steps of more tokens than this, cuBLAS gets a 16-bit copy of packed weights.
    unpack_tokens: int = 1024
    # In steps of more tokens than this, fp8 weights with scales by block meet activations rounded to fp8.
    fp8_tokens: float = inf
