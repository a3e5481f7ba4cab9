"""A client for many fast streams. One thread only receives while the clock runs, and parses afterwards."""

import json
import re
import socket
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import ExitStack
from selectors import EVENT_READ, DefaultSelector
from urllib.parse import urlsplit

from candelabra.errors import CandelabraError

EVENT = re.compile(rb"data: (\{.*\})\n")
PATIENCE = 120  # seconds for all streams to get their first token


class Stream:
    """One streamed completion, on a connection of its own."""

    def __init__(self, url: str, body: dict[str, object]) -> None:
        address = urlsplit(url)
        content = json.dumps(body | {"stream": True, "ignore_eos": True, "return_token_ids": True}).encode()
        head = (
            f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
        )
        self.socket = socket.create_connection((address.hostname, address.port))
        self.sent = time.perf_counter()
        self.socket.sendall(head.encode() + content)
        self.first_token = 0.0  # when it came
        self._received = bytearray()
        self._sizes: list[int] = []  # of `_received`, after each read
        self._times: list[float] = []  # of each read

    def receive(self) -> None:
        data, now = self.socket.recv(1 << 16), time.perf_counter()
        if not data:
            raise CandelabraError(f"a reply ended early: {self._received[-300:].decode(errors='replace')!r}")
        self._received += data
        self._sizes.append(len(self._received))
        self._times.append(now)
        if not self.first_token and b'data: {"id"' in self._received:
            self.first_token = now

    def arrivals(self) -> Iterator[float]:
        """When each token came."""
        for found in EVENT.finditer(self._received):
            chunk = json.loads(found[1])
            if "error" in chunk:
                raise CandelabraError(f"the server failed in mid-reply: {chunk['error']}")
            arrival = self._times[bisect_left(self._sizes, found.end())]
            yield from (arrival for choice in chunk["choices"] for _ in choice["token_ids"])


def listen(url: str, bodies: list[dict[str, object]], seconds: float) -> list[Stream]:
    """Start the streams together, and leave them `seconds` after the last has got its first token."""
    with ExitStack() as stack:
        readable = stack.enter_context(DefaultSelector())
        streams = [Stream(url, body) for body in bodies]
        for stream in streams:
            readable.register(stack.enter_context(stream.socket), EVENT_READ, stream)

        def receive() -> None:
            for key, _ in readable.select(timeout=0.1):
                key.data.receive()

        for stream in streams:
            while not stream.first_token:
                if time.perf_counter() > stream.sent + PATIENCE:
                    raise CandelabraError(f"a stream had no token after {PATIENCE} s")
                receive()
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            receive()
    return streams


def decode_rate(streams: list[Stream]) -> float:
    """Tokens a second of all streams together, from when the last of them began to decode."""
    start = max(stream.first_token for stream in streams)
    arrivals = [arrival for stream in streams for arrival in stream.arrivals() if arrival > start]
    if not arrivals:
        raise CandelabraError("no token came in the time given: raise --seconds")
    return len(arrivals) / (max(arrivals) - start)
