"""What a rank is doing, written by its main thread and read by its heartbeat."""

from collections.abc import Callable
from dataclasses import dataclass

import psutil

from candelabra.comm.messages import Heartbeat, Phase


@dataclass
class Status:
    phase: Phase = "starting"
    progress: Callable[[], tuple[int, int]] = lambda: (0, 0)  # bytes loaded, and in all
    step: int = 0
    memory: Callable[[], int] = lambda: psutil.Process().memory_info().rss

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(self.phase, *self.progress(), self.step, self.memory())
