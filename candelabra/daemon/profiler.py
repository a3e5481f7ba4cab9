"""Name the phases of a step, so that Nsight Systems and torch.profiler show them."""

from contextlib import ContextDecorator

import torch

HAS_NVTX = torch.backends.cuda.is_built()  # in a CPU build of torch, NVTX's functions raise


class ProfilerRange(ContextDecorator):
    """A named range on the host's timeline, around a block or a function that does not call itself.

    NVTX returns at once unless a profiler is attached. `record_function` is slow even then, so it is used
    only while torch.profiler runs.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._record: torch.profiler.record_function | None = None

    def __enter__(self) -> None:
        if HAS_NVTX:
            torch.cuda.nvtx.range_push(self._name)
        if torch._C._autograd._profiler_enabled():
            self._record = torch.profiler.record_function(self._name)
            self._record.__enter__()

    def __exit__(self, *exception: object) -> None:
        if self._record:
            self._record.__exit__(None, None, None)
            self._record = None
        if HAS_NVTX:
            torch.cuda.nvtx.range_pop()
