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
LEAST_FILES_KEPT = 64


def fit_limits_to_files() -> None:
    """Lower the limits on connections and on open requests, if the process may open too few files."""
    files = system.raise_open_file_limit(8 * limits.REQUESTS.most)
    # Kept for the server's own needs: watching and restarting the ranks, downloads and imports.
    kept = min(max(LEAST_FILES_KEPT, files // 8), files // 2)
    limits.CONNECTIONS.most = connections = min(limits.CONNECTIONS.most, files - kept)
    # Open requests never take all connections, so that probes and refusals get through.
    if (requests := connections * 6 // 7) < limits.REQUESTS.most:
        limits.REQUESTS.most = requests
        log.warning(
            "only %d requests and %d connections can be open at once, as `ulimit -Hn` allows %d files",
            *(requests, connections, files),
        )


@asynccontextmanager
async def fit_process(app: Starlette) -> AsyncIterator[None]:
    fit_limits_to_files()
    usual_interval, usual_thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.set_threshold(GC_THRESHOLD)
    yield
    sys.setswitchinterval(usual_interval)
    gc.set_threshold(*usual_thresholds)
