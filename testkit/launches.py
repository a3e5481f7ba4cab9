"""Other ways for the CUDA backend to launch its kernels."""

from candelabra.daemon.tuning.options import OPTIONS
from candelabra.ops.cuda.tuning import Tuning


def with_all_options(*names):
    """As on a card that takes every optional path which changes one of these fields."""
    changes = {name: value for option in OPTIONS for name, value in option.changes.items()}
    return Tuning(**{name: changes[name] for name in names})


PREFETCHING = with_all_options("warp_bytes", "upcoming_bytes")
FOLDING = with_all_options("folded_tokens")
# A start does not try these, as they show only after a long context.
OTHER_TUNINGS = [
    Tuning(split_pages=4),
    Tuning(split_pages=16),
    Tuning(attention_fill=2),
    Tuning(attention_merges_apart=True),
]
