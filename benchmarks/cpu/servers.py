"""Start a server on loopback, ours or llama.cpp's, and the loads to time it under."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import httpx
import psutil

from candelabra.cli.load_generator import Client


class Workload(NamedTuple):
    streams: int
    prompt_tokens: int
    reply_tokens: int
    figure: str  # which field of the client's `Figures` counts

    def rate(self, client: Client) -> float:
        """Tokens a second, in one run."""
        return getattr(client.measure(self.streams, self.prompt_tokens, self.reply_tokens), self.figure)


CASES = {
    "decode": Workload(1, 16, 128, "decode"),
    "prefill 512": Workload(1, 512, 1, "prefill"),
    "16 streams": Workload(16, 16, 64, "throughput"),
    "prefill 4096": Workload(1, 4096, 1, "prefill"),
    "decode at 8192": Workload(1, 8192 - 96, 64, "decode"),
}


@dataclass
class Running:
    """A server that is ready, and what it logged until then."""

    client: Client
    process: psutil.Process
    url: str
    log: str


def candelabra(model: object, *flags: object) -> list[object]:
    return [sys.executable, "-m", "candelabra", "--cpu", "--m", model, *flags]


@contextmanager
def running(command: list[object], environment: dict[str, str] | None = None) -> Iterator[Running]:
    """The command takes --host and --port, and answers /health with 200 once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile("w+") as log, httpx.Client() as http:
        words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(words, stdout=log, stderr=log, env=environment)
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if http.get(f"{url}/health").status_code == 200:
                        break
                time.sleep(0.05)
            log.seek(0)
            if process.poll() is not None:
                sys.exit(log.read())
            yield Running(Client(url), psutil.Process(process.pid), url, log.read())
        finally:
            process.terminate()
            process.wait()
