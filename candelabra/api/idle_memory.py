"""Give back the memory of a burst, once the server has nothing else to do."""

import asyncio
import gc
from contextlib import suppress
from typing import NoReturn

import psutil

from candelabra import system
from candelabra.api.service import Service

EVERY = 1  # seconds
WORTH_IT = 2 << 20  # bytes by which the process must have grown, as the collection takes tens of ms


async def return_memory_when_idle(service: Service) -> NoReturn:
    """Without this, the process would keep the size of its worst burst.

    asyncio's closed connections refer to themselves, so only a full collection frees them.
    """
    process = psutil.Process()
    size = process.memory_info().rss
    while True:
        await asyncio.sleep(EVERY)
        if service.open_requests or service.engine.load:
            continue
        with suppress(OSError):  # no file is left to read the size with
            if process.memory_info().rss > size + WORTH_IT:
                gc.collect()
                system.return_free_heap()
                size = process.memory_info().rss
