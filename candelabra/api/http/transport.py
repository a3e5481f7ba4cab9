"""Bodies in, JSON or server-sent events out, and no work for a client that has left."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any, NoReturn, TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from candelabra.api.http.record import current_record
from candelabra.errors import RequestError

T = TypeVar("T")
Json = dict[str, Any]

KEEP_ALIVE_SECONDS = 5.0


def parse(fields: Json, shape: type[T]) -> T:
    """The fields as a struct. An error names the field at fault. As in vLLM, 12.0 and "12" will do for 12."""
    try:
        return msgspec.convert(fields, shape, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        field = re.search(r"(?:`\$\.|^Object missing required field `(?=\w+`$))(\w+)", str(error))
        raise RequestError(str(error), field[1] if field else None) from None


def event(data: Json, named: bool = False) -> bytes:
    """One server-sent event."""
    name = f"event: {data['type']}\n".encode() if named else b""
    return name + b"data: " + msgspec.json.encode(data) + b"\n\n"


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class EventStream(StreamingResponse):
    """Sends ready-framed events, and `keep_alive` through a silence, so that no client or proxy gives up."""

    def __init__(self, events: AsyncGenerator[bytes, None], keep_alive: Callable[[], bytes]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=headers, media_type="text/event-stream")
        self._events, self._keep_alive = events, keep_alive
        self._silent = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            await while_connected(receive, race(self._relay(send), self._break_silence(send)))
        except ClientDisconnect:
            note_departure()
        await send({"type": "http.response.body"})

    async def _relay(self, send: Send) -> None:
        async with aclosing(self._events):
            async for events in self._events:
                if events:  # a token that the parser holds back is silence too
                    self._silent = False
                    await send({"type": "http.response.body", "body": events, "more_body": True})

    async def _break_silence(self, send: Send) -> NoReturn:
        while True:
            self._silent = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._silent:
                await send({"type": "http.response.body", "body": self._keep_alive(), "more_body": True})


async def while_connected(receive: Receive, work: Coroutine[None, None, T]) -> T:
    """The work's result. If the client leaves first, the work is cancelled and ClientDisconnect raised."""

    async def watch() -> NoReturn:
        while (await receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    return await race(work, watch())


async def race(*runners: Coroutine[None, None, T]) -> T:
    """The outcome of the first to end. The others have been cancelled and have cleaned up by then."""
    tasks = [asyncio.create_task(runner) for runner in runners]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(filter(asyncio.Task.done, tasks)).result()
    finally:
        await _cancel_all(tasks)
        # An error's traceback leads to this list, and so back to the error. Such a circle would keep a
        # departed client's whole request in memory until Python's collector came by.
        tasks.clear()


async def _cancel_all(tasks: list[asyncio.Task[T]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def note_departure() -> None:
    current_record().has_left = True
