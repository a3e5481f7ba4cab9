"""Where a request's tokens wait for the task that streams them, and when that task is woken."""

import asyncio
import time

from candelabra.runtime.request import Output

BURST = 32  # tokens that one stream may handle before the event loop serves the others
PAUSE_PER_READER = 0.2e-3  # seconds; so the readers are woken at most 5,000 times a second in all
LONGEST_PAUSE = 0.02  # seconds


class Outbox:
    """One request's unread outputs."""

    def __init__(self) -> None:
        self.outputs: list[Output] = []
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def take(self) -> list[Output]:
        """The oldest outputs, at least one."""
        if self.outputs:  # the reader is behind, and must not keep the event loop to itself
            await asyncio.sleep(0)
        while not self.outputs:
            self._woken.clear()
            await self._woken.wait()
        taken = self.outputs[:BURST]
        del self.outputs[:BURST]
        return taken


class ReaderPacer:
    """Wakes the readers of outboxes, and then pauses for a time that grows with their number.

    Waking a reader and writing to its socket cost about as much for several tokens as for one. So when many
    streams have very short steps, each gets the tokens of a few steps at once. Otherwise the pause is over
    before the next step is, and nothing waits.
    """

    def __init__(self) -> None:
        self.due: dict[Outbox, None] = {}  # those with new outputs, in order
        self._pause_end = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def wake_soon(self) -> None:
        pause = self._pause_end - time.monotonic()
        if pause <= 0:
            self._wake()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(pause, self._wake)

    def _wake(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        for outbox in self.due:
            outbox.wake()
        # Queued behind the readers, so that the time they take is no part of the pause.
        asyncio.get_running_loop().call_soon(self._pause, len(self.due))
        self.due.clear()

    def _pause(self, readers: int) -> None:
        self._pause_end = time.monotonic() + min(PAUSE_PER_READER * readers, LONGEST_PAUSE)
