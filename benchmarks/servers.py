"""Start a server for a benchmark, on loopback, and end it afterwards."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx
import psutil

from candelabra.cli.load_generator import Client


@dataclass
class Running:
    client: Client
    process: psutil.Process
    url: str
    log: str


def candelabra(model: object, *flags: object) -> list[object]:
    return [sys.executable, "-m", "candelabra", "--cpu", "--m", model, *flags]


@contextmanager
def running(command: list[object]) -> Iterator[Running]:
    """The command takes --host and --port, and answers /health with 200 once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile("w+") as log, httpx.Client() as http:
        words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(words, stdout=log, stderr=log)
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


def peak_memory(process: psutil.Process) -> int:
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
