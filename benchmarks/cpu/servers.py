"""Start a server on loopback, ours or llama.cpp's, and the loads to time it under."""

import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from candelabra.cli.load_generator import Client
from candelabra.errors import CandelabraError


class Workload(NamedTuple):
    streams: int
    prompt_tokens: int
    reply_tokens: int
    figure: str  # which field of the client's `Figures` counts

    def rate(self, client: Client) -> float:
        """Tokens a second, in one run. A reply with hardly any text has no decode rate, so it is run anew."""
        for _ in range(5):
            figures = client.measure(self.streams, self.prompt_tokens, self.reply_tokens)
            if rate := getattr(figures, self.figure):
                return rate
        raise CandelabraError("five replies in a row had too little text to time")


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
    seconds: float  # from its launch until it was ready


def candelabra(model: object, *flags: object) -> list[object]:
    return [sys.executable, "-m", "candelabra", "--cpu", "--m", model, *flags]


@contextmanager
def running(
    command: list[object],
    environment: dict[str, str] | None = None,
    log_path: Path | None = None,
    key: str | None = None,
) -> Iterator[Running]:
    """The command takes --host and --port, and answers /health with 200 once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with log_path.open("w") if log_path else tempfile.NamedTemporaryFile("w") as log:
        words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        launched = time.perf_counter()
        process = subprocess.Popen(words, stdout=log, stderr=log, env=environment)
        try:
            while process.poll() is None and not is_ready(url):
                time.sleep(0.05)
            seconds, logged = time.perf_counter() - launched, Path(log.name).read_text()
            if process.poll() is not None:
                raise CandelabraError(f"the server exited:\n{logged}")
            yield Running(Client(url, key=key), psutil.Process(process.pid), url, logged, seconds)
        finally:
            process.terminate()
            process.wait()


def is_ready(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health"):
            return True
    except OSError:  # no connection yet, or an error status
        return False
