"""A rank's process: heartbeat, start-up, then one step after another until the main process is gone."""

import ctypes
import gc
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from candelabra import hub
from candelabra.comm.channel import RankEnd
from candelabra.comm.messages import Fault, Launch, StepResult
from candelabra.daemon.status import Status
from candelabra.errors import CandelabraError, summarize

PR_SET_PDEATHSIG = 1


def main() -> NoReturn:
    _leave_signals_to_parent()
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    channel = RankEnd(launch)
    status = Status(channel.send)
    threading.Thread(target=_beat, args=(channel, status), daemon=True).start()
    orphaned = threading.Thread(target=_exit_with_parent, args=(launch.directory,))
    orphaned.start()
    try:
        _serve(_find_model(launch, status) if launch.link else launch, channel, status)
    except CandelabraError as error:
        channel.send(Fault(str(error)))
    except Exception as error:
        cause = f"{type(error).__name__} while {status.phase}: {summarize(error)}"
        channel.send(Fault(cause, traceback.format_exc()))
    # The main process ends all ranks. If this one left first, the others would report a broken collective.
    orphaned.join()
    sys.exit(1)


def _find_model(launch: Launch, status: Status) -> Launch:
    """This machine need not share any file with the main process."""
    model = launch.settings.model
    if Path(model).is_absolute():
        folder = hub.local_folder(model)
    else:
        status.phase = "downloading"
        folder = hub.download(model, revision=launch.settings.revision)
    return replace(launch, settings=replace(launch.settings, model=str(folder)))


def _serve(launch: Launch, channel: RankEnd, status: Status) -> NoReturn:
    gc.disable()  # torch's many objects are never garbage, and each pass over them is as long as ten steps
    from candelabra.daemon.startup import start  # torch takes a second to import: the heartbeat goes first

    gc.freeze()
    gc.enable()
    if not launch.settings.cpu:
        from torch.cuda import memory_reserved  # it asks torch's allocator, and never waits for the device

        status.memory = lambda: memory_reserved(launch.settings.devices[launch.rank])
    runner, ready = start(launch, status)
    channel.send(ready)

    def report(result: StepResult) -> None:
        status.step = result.number
        if launch.rank == 0:
            channel.send(result)

    pending = None
    while True:
        while pending and not pending.done() and not channel.has_step():
            pass  # whichever comes first; the wait is as short as a step
        if pending and pending.done():
            report(pending.result)
            pending = None
        before, pending = pending, runner.launch(channel.receive())
        if before:
            report(before.result)


def _beat(channel: RankEnd, status: Status) -> None:
    while True:
        channel.send(status.heartbeat())
        time.sleep(1 if status.phase == "serving" else 0.1)


def _leave_signals_to_parent() -> None:
    # A service manager signals every process at once, and requests need their ranks while they drain.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # a rank that is stopped must wake up to see that its parent is gone
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGCONT)


def _exit_with_parent(directory: str) -> None:
    sys.stdin.buffer.read()  # the pipe closes however the main process ends
    if directory:
        shutil.rmtree(directory, ignore_errors=True)
    os._exit(0)
