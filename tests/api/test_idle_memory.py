"""What a burst leaves behind is freed once the server is idle, and never beside a request."""

import asyncio
import gc
import weakref
from types import SimpleNamespace

import psutil

from candelabra.api import idle_memory


class Circle:
    def __init__(self):
        self.itself = self


def test_garbage_goes_when_the_last_request_has(monkeypatch):
    monkeypatch.setattr(idle_memory, "EVERY", 0)
    # The true size also falls whenever the system takes back mapped pages.
    memory = SimpleNamespace(rss=100 << 20)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda process: memory)
    service = SimpleNamespace(open_requests=1, engine=SimpleNamespace(load=0))

    async def turns():
        for _ in range(5):
            await asyncio.sleep(0)

    async def run():
        task = asyncio.create_task(idle_memory.return_memory_when_idle(service))
        await turns()
        garbage = weakref.ref(Circle())
        memory.rss += 64 << 20
        await turns()
        assert garbage()
        service.open_requests = 0
        await turns()
        assert not garbage()
        task.cancel()

    gc.disable()
    try:
        asyncio.run(run())
    finally:
        gc.enable()
