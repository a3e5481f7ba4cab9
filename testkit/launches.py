"""Launch nothing, or launch in other ways, to see what the CUDA backend would do."""

from collections.abc import Iterator
from contextlib import contextmanager

from candelabra.ops.cuda.launcher import Kernel, Launcher
from candelabra.ops.cuda.tuning import Tuning

OTHER_TUNINGS = [
    Tuning(fill=0.9),  # blocks that split K pay a second trip to memory, which a few idle ones may not repay
    Tuning(fill=2),
    Tuning(folded_tokens=0),
    Tuning(split_pages=4),
    Tuning(split_pages=16),
    Tuning(attention_fill=2),
    Tuning(attention_merges_apart=True),
]


@contextmanager
def dry(launch: Launcher) -> Iterator[list[Kernel]]:
    """Inside, a launch only adds its kernel to the list."""
    outer, launch.collected = launch.collected, []
    try:
        yield launch.collected
    finally:
        launch.collected = outer
