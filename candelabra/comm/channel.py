"""The command channel, on ZeroMQ.

On one machine it is a Unix socket in a directory that only its owner can enter. Between machines it is TCP,
encrypted by CURVE and open only to the ranks' keys.
"""

import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path

import msgspec
import zmq
import zmq.asyncio

from candelabra import system
from candelabra.comm.messages import Launch, Report, Step


class Note(msgspec.Struct, tag=True):
    """Leaves a value with the main process, or without one, asks for it."""

    key: str
    value: bytes | None = None


class KeyAllowList:
    def __init__(self, keys: Collection[str]) -> None:
        self._keys = keys

    def callback(self, domain: str, key: bytes) -> bool:
        return key.decode() in self._keys


def new_keys() -> tuple[str, str]:
    """Public and secret."""
    public, secret = zmq.curve_keypair()
    return public.decode(), secret.decode()


class MainEnd:
    """Sends each step to every rank, and hears from all of them."""

    def __init__(self, ranks: int) -> None:
        self._names = [str(rank).encode() for rank in range(ranks)]
        self._encoder, self._decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(Report | Note)
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._notes: dict[str, bytes] = {}
        self._stop_guard: Callable[[], None] = lambda: None

    def listen_in(self, directory: Path) -> None:
        self._socket.bind(_address(directory))

    def listen_on(self, host: str, keys: Collection[str]) -> tuple[str, str]:
        """For the holders of these public keys alone. Returns the address, and this end's public key."""
        from zmq.auth.asyncio import AsyncioAuthenticator

        guard = AsyncioAuthenticator(self._context)
        guard.configure_curve_callback(credentials_provider=KeyAllowList(keys))
        guard.start()
        self._stop_guard = guard.stop
        public, secret = new_keys()
        self._socket.curve_server, self._socket.curve_secretkey = True, secret.encode()
        self._socket.ipv6 = ":" in host
        self._socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        return self._socket.getsockopt_string(zmq.LAST_ENDPOINT), public

    def send(self, step: Step) -> None:
        data = self._encoder.encode(step)
        for name in self._names:
            self._socket.send_multipart([name, data])  # a router never blocks

    async def receive(self) -> tuple[int, Report]:
        while True:
            name, data = await self._socket.recv_multipart()
            message: Report | Note = self._decoder.decode(data)
            if not isinstance(message, Note):
                return int(name.rstrip(b"+")), message
            if message.value is not None:
                self._notes[message.key] = message.value
            self._socket.send_multipart([name, self._encoder.encode(self._notes.get(message.key))])

    def close(self) -> None:
        self._stop_guard()
        self._context.destroy(linger=0)


class RankEnd:
    """A socket belongs to one thread, so the heartbeat has one of its own."""

    def __init__(self, launch: Launch) -> None:
        self._decoder = msgspec.msgpack.Decoder(Step)
        self._steps, self._beats = _connect(launch, ""), _connect(launch, "+")
        self._owner = threading.current_thread()

    def send(self, report: Report) -> None:
        socket = self._steps if threading.current_thread() is self._owner else self._beats
        socket.send(msgspec.msgpack.encode(report))

    def has_step(self) -> bool:
        return bool(self._steps.poll(0))

    def receive(self) -> Step:
        return self._decoder.decode(self._steps.recv())


class RendezvousStore:
    """Where ranks that share no directory find each other: the main process keeps notes for them."""

    def __init__(self, launch: Launch) -> None:
        assert launch.link
        self.own_host = launch.link.own_host
        self._socket = _connect(launch, "?")

    def put(self, key: str, value: bytes) -> None:
        self._exchange(Note(key, value))

    def get(self, key: str) -> bytes:
        """Waits for it."""
        while (value := self._exchange(Note(key))) is None:
            time.sleep(0.02)
        return value

    def _exchange(self, note: Note) -> bytes | None:
        self._socket.send(msgspec.msgpack.encode(note))
        value: bytes | None = msgspec.msgpack.decode(self._socket.recv())
        return value


Rendezvous = Path | RendezvousStore


def rendezvous(launch: Launch) -> Rendezvous:
    return RendezvousStore(launch) if launch.link else Path(launch.directory)


def _address(directory: Path) -> str:
    return system.local_socket_address(directory / "channel")


def _connect(launch: Launch, mark: str) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    socket.routing_id, socket.linger = f"{launch.rank}{mark}".encode(), 0
    if link := launch.link:
        socket.curve_serverkey = link.server_key.encode()
        socket.curve_publickey, socket.curve_secretkey = link.public_key.encode(), link.secret_key.encode()
        socket.ipv6 = "[" in link.address
    socket.connect(link.address if link else _address(Path(launch.directory)))
    return socket
