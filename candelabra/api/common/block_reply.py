"""Answer a job in a dialect that opens, fills and closes one block after another: Messages and Responses."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from starlette.requests import Request
from starlette.responses import Response

from candelabra.api.generation import Delta, Deltas, TokenUsage
from candelabra.api.http.transport import EventStream, Json, JsonResponse, event, while_connected
from candelabra.api.jobs import Job
from candelabra.api.reply.parsing.call_gate import whole_arguments
from candelabra.api.reply.parsing.pieces import Piece, blocks


class BlockReply(ABC):
    """A reply as a series of blocks of reasoning, text or a call.

    Each abstract method yields the events of a stream and also builds up the plain reply, so the two cannot
    differ.
    """

    def __init__(self, job: Job, deltas: Deltas) -> None:
        self._deltas = deltas
        self._open: list[Piece] = []
        self.usage = TokenUsage(job)

    @abstractmethod
    def start(self) -> Iterator[Json]: ...
    @abstractmethod
    def open_block(self, piece: Piece) -> Iterator[Json]: ...
    @abstractmethod
    def fill_block(self, piece: Piece) -> Iterator[Json]: ...
    @abstractmethod
    def close_block(self, block: Piece, cut: bool) -> Iterator[Json]: ...
    @abstractmethod
    def finish(self, last: Delta) -> Iterator[Json]: ...
    @abstractmethod
    def failure(self, error: Exception) -> Json: ...
    @abstractmethod
    def keep_alive(self) -> Json: ...
    @abstractmethod
    def whole(self) -> Json: ...

    def frame(self, data: Json) -> bytes:
        return event(data, named=True)

    async def respond(self, request: Request, stream: bool) -> Response:
        if stream:
            return EventStream(self._stream(), lambda: self.frame(self.keep_alive()))
        await while_connected(request.receive, self.complete())
        return JsonResponse(self.whole())

    async def complete(self) -> None:
        async with aclosing(self.events()) as batches:
            async for _ in batches:
                pass

    async def events(self) -> AsyncGenerator[list[Json], None]:
        async with aclosing(self._deltas):
            yield list(self.start())
            async for delta in self._deltas:
                self.usage.add(delta)
                yield list(self.take(delta))

    async def _stream(self) -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(self.events()) as batches:
                async for batch in batches:
                    yield b"".join(map(self.frame, batch))
        except Exception as error:  # the status line has gone, so only an event can tell
            yield self.frame(self.failure(error))

    def take(self, delta: Delta) -> Iterator[Json]:
        for piece in delta.pieces:
            if self._open and self._open[0].block != piece.block:
                yield from self.close_open_block(cut=False)
            if not self._open:
                yield from self.open_block(piece)
            self._open.append(piece)
            if piece.text:
                yield from self.fill_block(piece)
        if delta.finish:
            yield from self.close_open_block(cut=delta.finish == "length")
            yield from self.finish(delta)

    def close_open_block(self, cut: bool) -> list[Json]:
        pieces, self._open = self._open, []
        # Agents run a call as soon as its block closes, so one that is not whole stays open.
        ended = [b for b in blocks(pieces) if not b.call or whole_arguments(b.text) is not None]
        return [data for block in ended for data in self.close_block(block, cut and not block.call)]
