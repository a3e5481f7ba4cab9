"""What the HTTP layer talks to: requests go in, tokens come out. It shares the server's event loop."""

import asyncio
import logging
from collections.abc import AsyncGenerator

from msgspec.structs import astuple

from candelabra.comm.messages import Capacity, Heartbeat, Ready, StepResult
from candelabra.runtime.request import Output, Request
from candelabra.runtime.scheduler import Scheduler
from candelabra.runtime.sequence import Sequence
from candelabra.runtime.supervisor import Supervisor
from candelabra.settings import Settings
from candelabra.units import show_size

log = logging.getLogger("candelabra")


class Engine:
    _supervisor: Supervisor
    _scheduler: Scheduler

    def __init__(self, settings: Settings) -> None:
        self.capacity: Capacity | None = None  # until every rank is ready
        self.heartbeats = [Heartbeat("starting", 0, 0, 0) for _ in settings.devices]
        self.failure: str | None = None
        self.ready = asyncio.Event()
        self._prefix_cache = settings.prefix_cache
        self._queues: dict[Sequence, asyncio.Queue[Output]] = {}

    async def run(self, settings: Settings) -> None:
        """Start the ranks and serve until one fails or this is cancelled. Either way, no rank is left."""
        self._supervisor = Supervisor(settings, self.heartbeats)
        try:
            await self._supervisor.run(self._on_ready, self._on_result)
        except Exception as error:
            self.failure = str(error)
            raise
        finally:
            self.failure = self.failure or "the server is shutting down"
            self._supervisor.close()
            for queue in self._queues.values():
                queue.put_nowait(Output(token=0, finish="error", error=self.failure))

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """One output a token; the last has `finish`. Closing the generator aborts the request."""
        if self.failure:
            yield Output(token=0, finish="error", error=self.failure)
            return
        seq = self._scheduler.add(request)
        queue = self._queues[seq] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        loop.call_soon(self._send_steps)  # not at once: requests that arrive together share their first step
        try:
            while True:
                output = await queue.get()
                yield output
                if output.finish:
                    return
        finally:
            del self._queues[seq]
            self._scheduler.end(seq)

    def _on_ready(self, ranks: list[Ready]) -> None:
        # Shards are unequal, and so is what fits beside them.
        capacity = Capacity(*map(min, zip(*(astuple(rank.capacity) for rank in ranks), strict=True)))
        for notice in dict.fromkeys(notice for rank in ranks for notice in rank.notices):
            log.warning("%s", notice)
        for index, rank in enumerate(ranks):
            sizes = show_size(rank.weight_bytes), show_size(rank.cache_bytes)
            log.info("rank %d: %s; %s of weights, %s of cache", index, rank.device, *sizes)
        log.info("context %d tokens, %d sequences at a time", capacity.max_model_len, capacity.max_num_seqs)
        self._scheduler = Scheduler(capacity, self._prefix_cache)
        self.capacity = capacity
        self.ready.set()

    def _on_result(self, result: StepResult) -> None:
        outputs = self._scheduler.complete(result)
        self._send_steps()
        for seq, output in outputs:
            self._queues[seq].put_nowait(output)

    def _send_steps(self) -> None:
        while not self.failure and (step := self._scheduler.schedule()):
            self._supervisor.channel.send(step)
