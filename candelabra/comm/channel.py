"""The command channel: ZeroMQ over a Unix socket, in a directory that only its owner can enter."""

import threading
from pathlib import Path

import msgspec
import zmq
import zmq.asyncio

from candelabra.comm.messages import Report, Step


def _address(directory: Path) -> str:
    return f"ipc://{directory / 'channel'}"


class MainEnd:
    """Sends each step to every rank, and hears from all of them."""

    def __init__(self, directory: Path, ranks: int) -> None:
        self._names = [str(rank).encode() for rank in range(ranks)]
        self._encoder, self._decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(Report)
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.bind(_address(directory))

    def send(self, step: Step) -> None:
        data = self._encoder.encode(step)
        for name in self._names:
            self._socket.send_multipart([name, data])  # a router never blocks

    async def receive(self) -> tuple[int, Report]:
        name, data = await self._socket.recv_multipart()
        return int(name.rstrip(b"+")), self._decoder.decode(data)

    def close(self) -> None:
        self._context.destroy(linger=0)


class RankEnd:
    """A socket belongs to one thread, so the heartbeat has one of its own."""

    def __init__(self, directory: Path, rank: int) -> None:
        self._context = zmq.Context()
        self._decoder = msgspec.msgpack.Decoder(Step)
        self._steps, self._beats = (self._connect(directory, f"{rank}{mark}") for mark in ("", "+"))
        self._owner = threading.current_thread()

    def _connect(self, directory: Path, name: str) -> zmq.Socket[bytes]:
        socket = self._context.socket(zmq.DEALER)
        socket.setsockopt_string(zmq.ROUTING_ID, name)
        socket.connect(_address(directory))
        return socket

    def send(self, report: Report) -> None:
        socket = self._steps if threading.current_thread() is self._owner else self._beats
        socket.send(msgspec.msgpack.encode(report))

    def has_step(self) -> bool:
        return bool(self._steps.poll(0))

    def receive(self) -> Step:
        return self._decoder.decode(self._steps.recv())
