"""A rank's process: heartbeat, start-up, then one step after another until the main process is gone."""

import os
import shutil
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

import msgspec

from candelabra.comm.channel import RankEnd
from candelabra.comm.messages import Fault, Launch, StepResult
from candelabra.daemon.status import Status
from candelabra.errors import CandelabraError


def main() -> NoReturn:
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    channel, status = RankEnd(Path(launch.directory), launch.rank), Status()
    threading.Thread(target=_beat, args=(channel, status), daemon=True).start()
    orphaned = threading.Thread(target=_exit_with_parent, args=(launch.directory,))
    orphaned.start()
    try:
        _serve(launch, channel, status)
    except CandelabraError as error:
        channel.send(Fault(str(error)))
    except Exception as error:
        channel.send(Fault(f"{type(error).__name__} while {status.phase}: {error}", traceback.format_exc()))
    # The main process ends all ranks. If this one left first, the others would report a broken collective.
    orphaned.join()
    sys.exit(1)


def _serve(launch: Launch, channel: RankEnd, status: Status) -> NoReturn:
    from candelabra.daemon.guide import Guides
    from candelabra.daemon.startup import start  # torch takes a second to import: the heartbeat goes first

    runner, ready = start(launch, status)
    runner.guides = Guides(Path(launch.settings.model), ready.capacity.vocab)
    runner.lookups = launch.settings.lookup_drafts
    channel.send(ready)

    def report(result: StepResult) -> None:
        status.step = result.number
        if launch.rank == 0:
            channel.send(result)

    flight = None
    while True:
        while flight and not flight.done() and not channel.has_step():
            pass  # whichever comes first; the wait is as short as a step
        if flight and flight.done():
            report(flight.result)
            flight = None
        before, flight = flight, runner.launch(channel.receive())
        if before:
            report(before.result)


def _beat(channel: RankEnd, status: Status) -> None:
    while True:
        channel.send(status.heartbeat())
        time.sleep(1 if status.phase == "serving" else 0.1)


def _exit_with_parent(directory: str) -> None:
    sys.stdin.buffer.read()  # the pipe closes however the main process ends
    shutil.rmtree(directory, ignore_errors=True)
    os._exit(0)
