"""Read a JSON body, and refuse one that is past a limit before decoding it."""

import asyncio
import codecs
from contextlib import suppress
from itertools import accumulate

import msgspec
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from candelabra.api.http import limits
from candelabra.api.http.surrogates import mend_surrogates
from candelabra.api.http.transport import Json
from candelabra.errors import RequestError

DEPTH_CHANGES = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in DEPTH_CHANGES)
SMALL_BODY = 64 << 10  # bytes. Others' large uploads never get such a request refused.


class BodyBudget:
    """Middleware that limits the bytes of all bodies together.

    A body counts until its answer has gone, because the text and the images in it are kept that long.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def receive_and_count() -> Message:
            nonlocal size
            message = await receive()
            if more := len(message.get("body", b"")):
                size += more
                self._held += more
                if size > SMALL_BODY:
                    limits.BODIES.check(self._held)
            return message

        try:
            await self._app(scope, receive_and_count, send)
        finally:
            self._held -= size


class StructureCounter:
    """Counts the nesting, containers, keys and values of JSON as it arrives, with no loop over its bytes."""

    def __init__(self) -> None:
        self.deepest = self.containers = self.keys = 0
        self.values = 1  # an empty container counts as holding one
        self._depth, self._in_string, self._escape = 0, False, b""

    def feed(self, chunk: bytes) -> None:
        # With the escaped backslashes and quotes gone, every quote that is left begins or ends a string.
        text = (self._escape + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if text.endswith(b"\\") else b""  # it applies to the next chunk's first byte
        parts = text.split(b'"')
        outside = b"".join(parts[1::2] if self._in_string else parts[::2])
        quotes = len(parts) - 1
        if quotes % 2:
            self._in_string = not self._in_string
        brackets = outside.translate(None, NOT_BRACKETS)
        depths = list(accumulate(map(DEPTH_CHANGES.__getitem__, brackets), initial=self._depth))
        self._depth, self.deepest = depths[-1], max(self.deepest, max(depths))
        opened = brackets.count(b"[") + brackets.count(b"{")
        self.containers += opened
        self.values += opened + outside.count(b",")
        self.keys += outside.count(b":")


async def read_body(request: Request) -> Json:
    limits.BODY.check(int(request.headers.get("content-length", 0)))
    body, counter = bytearray(), StructureCounter()
    async for chunk in request.stream():
        body += chunk
        counter.feed(chunk)
        limits.BODY.check(len(body))
        limits.DEPTH.check(counter.deepest)
        limits.CONTAINERS.check(counter.containers)
        limits.KEYS.check(counter.keys)
        limits.VALUES.check(counter.values)
    if body.startswith(codecs.BOM_UTF8):  # PowerShell and .NET write one
        del body[: len(codecs.BOM_UTF8)]
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        raise RequestError("the body begins with the byte-order mark of UTF-16 or UTF-32: send it as UTF-8")
    with suppress(RequestError):  # nearly every body is sound, and is spared the search
        return decode(body, "the body")
    for _ in mend_surrogates(body):
        await asyncio.sleep(0)
    return decode(body, "the body")


def read_embedded(text: str, param: str) -> Json:
    """A schema that came inside a string, where `read_body` could not see into it."""
    limits.GRAMMAR.check(len(text), param)
    data, counter = text.encode(), StructureCounter()
    counter.feed(data)
    limits.DEPTH.check(counter.deepest, param)
    return decode(data, "the schema", param)


def decode(data: bytes | bytearray, what: str, param: str | None = None) -> Json:
    try:
        return msgspec.json.decode(data, type=Json)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"{what} is not a valid JSON object: {error}", param) from None
