"""A semaphore that is fair among API keys."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple


class TurnWaiter(NamedTuple):
    priority: int
    place: int
    arrival: int
    granted: asyncio.Future[None]


class Turns:
    """Lets a few holders in at a time, in the order in which the scheduler gives out rows.

    A free turn goes to the key that holds the fewest, and among equals to the one served longest ago.
    Within a key it goes to the lowest priority, and then to the first that came.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._lines: dict[bytes, list[TurnWaiter]] = {}  # a heap for each key that is waiting
        self._held: Counter[bytes] = Counter()
        self._last_served: Counter[bytes] = Counter()
        self._clock = count(1)

    @property
    def all_taken(self) -> bool:
        return self._held.total() + sum(map(len, self._lines.values())) >= self._most

    @asynccontextmanager
    async def take(self, key: bytes, priority: int, patience: int = 0) -> AsyncIterator[None]:
        """With `patience`, up to that many later ones of the same key and priority may go first."""
        loop = asyncio.get_running_loop()
        granted, arrival = loop.create_future(), next(self._clock)
        heappush(self._lines.setdefault(key, []), TurnWaiter(priority, arrival + patience, arrival, granted))
        self._grant()
        try:
            await granted  # cancelling the waiter cancels this too, unless its turn has just come
            yield
        finally:
            if not granted.cancelled():
                self._held[key] -= 1
                loop.call_soon(self._grant)  # not at once, so that a holder who wants another is in line

    def _grant(self) -> None:
        while self._lines and self._held.total() < self._most:
            key = min(self._lines, key=lambda key: (self._held[key], self._last_served[key]))
            waiter = heappop(self._lines[key])
            if not self._lines[key]:
                del self._lines[key]
            if not waiter.granted.cancelled():
                self._held[key] += 1
                self._last_served[key] = next(self._clock)
                waiter.granted.set_result(None)
