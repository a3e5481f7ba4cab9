"""Start the ranks, listen to them, notice when one fails, and end them all."""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import msgspec

from candelabra.comm.channel import MainEnd
from candelabra.comm.messages import Fault, Heartbeat, Launch, Ready, StepResult
from candelabra.errors import CandelabraError
from candelabra.runtime.progress import track
from candelabra.settings import Settings

log = logging.getLogger("candelabra")
DAEMON = [sys.executable, "-P", "-m", "candelabra.daemon"]
# Deadlines count ticks, not the clock, so a machine that was suspended loses no rank.
TICK = 0.25
SILENCE_LIMIT = 30.0  # seconds without a heartbeat from a rank that is serving
CONNECT_LIMIT = 25.0  # seconds for the first all-reduce, once every rank has come to it


class Supervisor:
    def __init__(self, settings: Settings, heartbeats: list[Heartbeat]) -> None:
        """Keeps `heartbeats` up to date."""
        ranks = len(settings.devices)
        self._heartbeats = heartbeats
        self._silence = [0.0] * ranks
        self._directory = _private_directory()
        self.channel = MainEnd(self._directory, ranks)
        self._tracker = track(ranks)
        self._daemons = [_spawn(Launch(settings, rank, str(self._directory))) for rank in range(ranks)]

    async def run(
        self, on_ready: Callable[[list[Ready]], None], on_result: Callable[[StepResult], None]
    ) -> None:
        """Runs until a rank fails, and raises its cause."""
        tasks = [asyncio.create_task(job) for job in (self._listen(on_ready, on_result), self._watch())]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def close(self) -> None:
        self._tracker.close()
        for daemon in self._daemons:
            daemon.kill()  # a rank owns nothing that needs saving
        for daemon in self._daemons:
            daemon.communicate()
        self.channel.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    async def _listen(
        self, on_ready: Callable[[list[Ready]], None], on_result: Callable[[StepResult], None]
    ) -> NoReturn:
        ready: dict[int, Ready] = {}
        while True:
            rank, report = await self.channel.receive()
            if isinstance(report, StepResult):
                on_result(report)
            elif isinstance(report, Heartbeat):
                self._silence[rank], self._heartbeats[rank] = 0, report
                if rank not in ready:
                    self._tracker.update(rank, report)
            elif isinstance(report, Fault):
                self._check_alive()  # a rank that died is the cause of what the others report
                log.debug("%s", report.trace)
                raise CandelabraError(f"rank {rank}: {report.cause}")
            else:
                ready[rank] = report
                self._heartbeats[rank] = report.heartbeat
                self._tracker.update(rank, report.heartbeat)
                if len(ready) == len(self._daemons):
                    self._tracker.close()
                    # All is connected and mapped. Without the names, even SIGKILL leaves nothing behind.
                    shutil.rmtree(self._directory)
                    on_ready([ready[rank] for rank in sorted(ready)])

    async def _watch(self) -> NoReturn:
        connecting = 0.0
        while True:
            await asyncio.sleep(TICK)
            self._check_alive()
            phases = [beat.phase for beat in self._heartbeats]
            for rank, beat in enumerate(self._heartbeats):
                self._silence[rank] += TICK
                if beat.phase == "serving" and self._silence[rank] > SILENCE_LIMIT:
                    raise CandelabraError(
                        f"rank {rank}: no heartbeat for {SILENCE_LIMIT:.0f} s, after step {beat.step}. "
                        "Its process is stopped or frozen"
                    )
            connecting += TICK * ("connecting" in phases and not {"starting", "checking"} & set(phases))
            if connecting > CONNECT_LIMIT:
                raise CandelabraError(
                    f"rank {phases.index('connecting')}: the first all-reduce did not return in "
                    f"{CONNECT_LIMIT:.0f} s. Between GPUs the usual cause is peer-to-peer traffic blocked by "
                    "the IOMMU or ACS: try NCCL_P2P_DISABLE=1, and NCCL_DEBUG=INFO for details"
                )

    def _check_alive(self) -> None:
        for rank, daemon in enumerate(self._daemons):
            code = daemon.poll()
            if code is not None:
                how = (
                    f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                )
                hint = "; the system sends that when it runs out of memory" if code == -signal.SIGKILL else ""
                raise CandelabraError(
                    f"rank {rank}: its process {how} while {self._heartbeats[rank].phase}{hint}"
                )


def _private_directory() -> Path:
    """In memory if possible, as the CPU collectives map a file there. The path of a socket must be short."""
    places = [place for place in ("/dev/shm", "/tmp") if os.access(place, os.W_OK)]
    return Path(tempfile.mkdtemp(prefix="candelabra-", dir=places[0] if places else None))


def _spawn(launch: Launch) -> subprocess.Popen[bytes]:
    # In a session of its own, so that Ctrl-C reaches the main process alone. The pipe is its lifeline.
    daemon = subprocess.Popen(DAEMON, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
    assert daemon.stdin
    with contextlib.suppress(BrokenPipeError):  # the watch will say why
        daemon.stdin.write(msgspec.json.encode(launch) + b"\n")
    return daemon
