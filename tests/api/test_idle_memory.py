"""What a burst leaves behind is freed once the server is idle, and never beside a request."""

import asyncio
import gc
import mmap
import weakref
from types import SimpleNamespace

from candelabra.api import idle_memory


class Circle:
    def __init__(self):
        self.itself = self
        self.buffer = mmap.mmap(-1, 64 << 20)  # new pages: the heap may have that much free already
        self.buffer.write(b"a" * len(self.buffer))


def test_garbage_goes_when_the_last_request_has(monkeypatch):
    monkeypatch.setattr(idle_memory, "EVERY", 0)
    service = SimpleNamespace(open_requests=1, engine=SimpleNamespace(load=0))

    async def turns():
        for _ in range(5):
            await asyncio.sleep(0)

    async def run():
        task = asyncio.create_task(idle_memory.return_memory_when_idle(service))
        await turns()
        garbage = weakref.ref(Circle())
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
