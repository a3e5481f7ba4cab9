"""Where the ranks' processes run."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Protocol

import msgspec

from candelabra.comm.channel import MainEnd
from candelabra.comm.messages import Launch
from candelabra.settings import Settings

DAEMON = [sys.executable, "-P", "-m", "candelabra.daemon"]


class Ranks(Protocol):
    """One start of all ranks. It has a channel of its own, so no message can come from an earlier start."""

    channel: MainEnd

    def ended(self) -> tuple[int, str] | None:
        """A rank whose process is gone, and how it went."""

    def on_ready(self) -> None: ...

    def close(self) -> None:
        """End them all. A rank owns nothing that needs saving."""


class LocalRanks:
    def __init__(self, settings: Settings) -> None:
        ranks = len(settings.devices)
        self._directory = _private_directory()
        self.channel = MainEnd(self._directory, ranks)
        self._daemons = [_spawn(Launch(settings, rank, str(self._directory))) for rank in range(ranks)]

    def ended(self) -> tuple[int, str] | None:
        for rank, daemon in enumerate(self._daemons):
            code = daemon.poll()
            if code == -signal.SIGKILL:
                return rank, "was ended by SIGKILL (which the system sends when it runs out of memory)"
            if code is not None:
                return (
                    rank,
                    f"was ended by {signal.Signals(-code).name}"
                    if code < 0
                    else f"exited with status {code}",
                )
        return None

    def on_ready(self) -> None:
        # All is connected and mapped. Without the names, even SIGKILL leaves nothing behind.
        shutil.rmtree(self._directory, ignore_errors=True)

    def close(self) -> None:
        for daemon in self._daemons:
            daemon.kill()
        for daemon in self._daemons:
            daemon.communicate()
        self.channel.close()
        shutil.rmtree(self._directory, ignore_errors=True)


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
