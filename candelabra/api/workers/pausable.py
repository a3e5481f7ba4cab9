"""Run a function in a thread, a slice at a time.

Nothing can interrupt a thread, so slow code calls `stop_if_abandoned` and `yield_point`. Outside such a
thread they do nothing.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")

SLICE_SECONDS = 0.05  # of CPU time


class Abandoned(BaseException):
    """Unwinds work that is no longer wanted. Code that turns any `Exception` into a 400 lets this pass."""


class PausableWork(Generic[T]):
    """A function that the event loop advances as it would a generator. Between slices its thread sleeps."""

    def __init__(self, work: Callable[[], T], threads: Executor) -> None:
        self._work, self._threads = work, threads
        self._call: Future[None] | None = None  # None while it has no thread
        self._result: T
        self._resumed = threading.Semaphore(0)
        self._halted = asyncio.Event()  # the thread has paused or ended
        self._tell_loop = partial(asyncio.get_running_loop().call_soon_threadsafe, self._halted.set)
        self._slice_end = 0.0
        self.is_slow = False  # its slices may hold long calls
        self.is_abandoned = False
        self.errand: Callable[[], Coroutine[None, None, None]] | None = None  # to await before the next slice

    @property
    def is_done(self) -> bool:
        return self._call is not None and self._call.done()

    def result(self) -> T:
        """What the function returned or raised."""
        assert self._call is not None
        self._call.result()
        return self._result

    async def advance(self) -> None:
        """Run one slice. If this is cancelled, it returns only once the thread has stopped."""
        self._halted.clear()
        if self._call is None:
            self._call = self._threads.submit(copy_context().run, self._run)
            tell_loop = self._tell_loop
            self._call.add_done_callback(lambda _: tell_loop())
        else:
            self._resumed.release()
        try:
            await self._halted.wait()
        except asyncio.CancelledError:
            await self.close()
            raise

    async def close(self) -> None:
        """End the thread, if it has not ended, and forget its outcome."""
        self.is_abandoned = True
        self._resumed.release()
        while self._call is not None and not self._call.done():
            self._halted.clear()
            await self._halted.wait()
        self._call = (
            None  # an error's traceback leads back here, and that circle would keep the request's body
        )

    # The rest runs in the thread.

    @property
    def is_out_of_time(self) -> bool:
        return time.thread_time() >= self._slice_end

    def pause(self) -> None:
        self._tell_loop()
        self._resumed.acquire()
        stop_if_abandoned()
        self._slice_end = time.thread_time() + SLICE_SECONDS

    def _run(self) -> None:
        _current.set(self)
        self._slice_end = time.thread_time() + SLICE_SECONDS
        with suppress(Abandoned):
            self._result = self._work()


_current: ContextVar[PausableWork[Any] | None] = ContextVar("pausable work", default=None)


def stop_if_abandoned() -> None:
    """For a place that holds too much memory to pause at."""
    if (work := _current.get()) and work.is_abandoned:
        raise Abandoned


def yield_point(before_long_call: bool = False) -> None:
    """Stop if the client has left, and let others run if the slice is over.

    A long call is one that may take more than a slice, and has no yield point inside.
    """
    stop_if_abandoned()
    if (work := _current.get()) and (work.is_out_of_time or (before_long_call and not work.is_slow)):
        work.pause()


def run_errand(errand: Callable[[], Coroutine[None, None, T]]) -> T:
    """Pause while the event loop awaits something that takes none of this process's time, such as a child.

    An error of the errand's ends the whole work. Outside a worker's thread, it gets a loop of its own.
    """
    if (work := _current.get()) is None:
        return asyncio.run(errand())
    results: list[T] = []

    async def keep_result() -> None:
        results.append(await errand())

    stop_if_abandoned()
    work.errand = keep_result
    work.pause()
    return results[0]
