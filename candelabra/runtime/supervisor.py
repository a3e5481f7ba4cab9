"""One life of the ranks: start them, listen to them, notice when one fails, and end them all."""

import asyncio
import logging
from collections.abc import Callable
from typing import NoReturn

from candelabra.comm.messages import Fault, Heartbeat, Ready, Step, StepResult
from candelabra.errors import CandelabraError
from candelabra.runtime.launcher import LocalRanks, Ranks
from candelabra.runtime.progress import track
from candelabra.runtime.watch import TICK, RankFailure, Watch
from candelabra.settings import Settings

log = logging.getLogger("candelabra")


class Supervisor:
    def __init__(self, settings: Settings, watch: Watch) -> None:
        self._watch = watch
        self._ranks: Ranks = LocalRanks(settings)
        self._tracker = track(len(settings.devices))

    async def run(
        self, on_ready: Callable[[list[Ready]], None], on_result: Callable[[StepResult], None]
    ) -> None:
        """Runs until a rank fails, and raises its cause. No rank is left by then."""
        tasks = [asyncio.create_task(job) for job in (self._listen(on_ready, on_result), self._look())]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            self._tracker.close()
            self._ranks.close()

    def send(self, step: Step) -> None:
        self._ranks.channel.send(step)
        self._watch.sent(step)

    async def _listen(
        self, on_ready: Callable[[list[Ready]], None], on_result: Callable[[StepResult], None]
    ) -> NoReturn:
        ready: dict[int, Ready] = {}
        while True:
            rank, report = await self._ranks.channel.receive()
            if isinstance(report, StepResult):
                self._watch.done()
                on_result(report)
            elif isinstance(report, Fault):
                self._check_alive()  # a rank that died is the cause of what the others report
                log.debug("%s", report.trace)
                if rank in ready:
                    raise RankFailure(rank, report.cause)
                raise CandelabraError(f"rank {rank}: {report.cause}")
            elif rank in ready and isinstance(report, Heartbeat):
                if report.phase == "serving":  # an older one can arrive late, as it has a socket of its own
                    self._watch.hear(rank, report)
            else:
                beat = report if isinstance(report, Heartbeat) else ready.setdefault(rank, report).heartbeat
                self._watch.hear(rank, beat)
                self._tracker.update(rank, beat)
                if len(ready) == len(self._watch.heartbeats):
                    self._tracker.close()
                    self._ranks.on_ready()
                    on_ready([ready[rank] for rank in sorted(ready)])

    async def _look(self) -> NoReturn:
        while True:
            await asyncio.sleep(TICK)
            self._check_alive()
            self._watch.tick()

    def _check_alive(self) -> None:
        if ended := self._ranks.ended():
            rank, how = ended
            raise RankFailure(rank, f"while {self._watch.heartbeats[rank].phase}, its process {how}")
