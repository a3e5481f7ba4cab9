"""Fit the process to thousands of connections, and to threads that work beside the event loop."""

import gc
import logging
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette

from candelabra import system
from candelabra.api.http import limits
from candelabra.limits import GC_THRESHOLD

log = logging.getLogger(__name__)

# After each write to a socket, the loop waits this long for a thread that renders a template.
# With Python's usual 5 ms, one step of 32 streams would take 160 ms.
SWITCH_SECONDS = 50e-6


def allow_requests() -> int:
    """How many requests can be open. A quarter of the files is kept for ranks, probes and refusals."""
    open_files = system.raise_open_file_limit(8 * limits.REQUESTS.most)
    most = min(limits.REQUESTS.most, open_files * 3 // 4)
    if most < limits.REQUESTS.most:
        log.warning("only %d requests can be open at once, as `ulimit -Hn` allows %d files", most, open_files)
    return most


@asynccontextmanager
async def fit_process(app: Starlette) -> AsyncIterator[None]:
    limits.REQUESTS.most = allow_requests()
    usual_interval, usual_thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.set_threshold(GC_THRESHOLD)
    yield
    sys.setswitchinterval(usual_interval)
    gc.set_threshold(*usual_thresholds)
