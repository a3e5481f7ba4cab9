"""What a rank is doing, written by its main thread and read by its heartbeat."""

from collections.abc import Callable

import psutil

from candelabra.comm.messages import Heartbeat, Phase


class Status:
    def __init__(self, announce: Callable[[Heartbeat], None] = lambda beat: None) -> None:
        """`announce` hears of each new phase at once, however short it is."""
        self.progress: Callable[[], tuple[int, int]] = lambda: (0, 0)  # bytes loaded, and in all
        self.memory: Callable[[], int] = lambda: psutil.Process().memory_info().rss
        self.step = 0
        self._phase: Phase = "starting"
        self._announce = announce

    @property
    def phase(self) -> Phase:
        return self._phase

    @phase.setter
    def phase(self, phase: Phase) -> None:
        self._phase = phase
        self._announce(self.heartbeat())

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(self._phase, *self.progress(), self.step, self.memory())
