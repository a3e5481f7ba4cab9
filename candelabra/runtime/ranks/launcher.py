"""Where the ranks' processes run."""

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
from typing import Protocol

import msgspec
import psutil

from candelabra.comm.channel import MainEnd
from candelabra.comm.messages import Launch
from candelabra.runtime.ranks.watchdog import Vitals
from candelabra.settings import Settings

log = logging.getLogger("candelabra")
DAEMON = [sys.executable, "-P", "-m", "candelabra.daemon"]
TIME_TO_DIE = 30  # seconds; a driver takes a while to free a killed process's memory


class Ranks(Protocol):
    """One start of all ranks. It has a channel of its own, so no message can come from an earlier start."""

    async def start(self, channel: MainEnd, on_wait: Callable[[int], None]) -> None:
        """Returns once all have a process. `on_wait` hears of each rank that finds no machine for now."""

    def vitals(self) -> list[Vitals]: ...

    def on_ready(self) -> None: ...

    async def close(self) -> None:
        """End them all, however far `start` came. A rank owns nothing that needs saving."""


class Daemon:
    """One rank's process. It ends when the process that made it does."""

    def __init__(self, launch: Launch) -> None:
        # In a session of its own, so that Ctrl-C reaches the main process alone. The pipe is its lifeline.
        self._process = subprocess.Popen(DAEMON, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
        self._seen = psutil.Process(self._process.pid)
        assert self._process.stdin
        self._lifeline = self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # the watch will say why
            self._lifeline.write(msgspec.json.encode(launch) + b"\n")

    def vitals(self) -> Vitals:
        code = self._process.poll()
        if code is not None:
            return Vitals(ended=f"its process {_describe_exit(code)}")
        with self._seen.oneshot():
            return Vitals(sum(self._seen.cpu_times()[:2]), self._seen.status() == psutil.STATUS_STOPPED)

    def kill(self) -> None:
        self._process.kill()
        self._lifeline.close()

    async def wait(self) -> None:
        for _ in range(TIME_TO_DIE * 100):
            if self._process.poll() is not None:
                return
            await asyncio.sleep(0.01)
        log.warning("process %d outlives SIGKILL, and may still hold its device", self._process.pid)


class LocalRanks:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._directory = _private_directory()
        self._daemons: list[Daemon] = []

    async def start(self, channel: MainEnd, on_wait: Callable[[int], None]) -> None:
        channel.listen_in(self._directory)
        for rank in range(len(self._settings.devices)):
            self._daemons.append(Daemon(Launch(self._settings, rank, str(self._directory))))

    def vitals(self) -> list[Vitals]:
        return [daemon.vitals() for daemon in self._daemons]

    def on_ready(self) -> None:
        # All is connected and mapped. Without the names, even SIGKILL leaves nothing behind.
        shutil.rmtree(self._directory, ignore_errors=True)

    async def close(self) -> None:
        for daemon in self._daemons:
            daemon.kill()
        shutil.rmtree(self._directory, ignore_errors=True)
        for daemon in self._daemons:
            await daemon.wait()


def _private_directory() -> Path:
    """In memory if possible, as the CPU collectives map a file there. The path of a socket must be short."""
    places = [place for place in ("/dev/shm", "/tmp") if os.access(place, os.W_OK)]
    return Path(tempfile.mkdtemp(prefix="candelabra-", dir=places[0] if places else None))


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    if code == -signal.SIGKILL:
        return "was ended by SIGKILL (which the system sends when it runs out of memory)"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"
