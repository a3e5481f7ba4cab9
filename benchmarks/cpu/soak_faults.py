"""The faults of the soak. Each raises if the server does not bear it."""

import io
import os
import signal
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from PIL import Image

from testkit.server.process import wait_until
from testkit.server.raw_clients import connect, has_news, read_answer, request_bytes
from testkit.small_models.pictures import content, data_url

KINDS = "broken_rank", "request_burst", "idle_burst", "half_sent", "stalled_log", "abandoned_photos"
# Its priority puts it before the queued requests, so that a fault is over while they still run.
FIRST = {"max_tokens": 1, "priority": -1}
PROBE = request_bytes("/v1/completions", FIRST | {"prompt": [1]})


class Recovery(NamedTuple):
    fault: str
    noticed: float  # seconds from the fault until the server counts a restart
    healthy: float  # and until /health answers 200 again


class LogPipe:
    """A pipe for the server's log, whose reader can pause as a pager or a log collector does."""

    def __init__(self):
        self._outlet, self.inlet = os.pipe()
        self._flowing = threading.Event()
        self._flowing.set()

    def copy_to(self, path):
        def copy():
            with open(path, "ab", buffering=0) as file:
                while self._flowing.wait() and (text := os.read(self._outlet, 1 << 16)):
                    file.write(text)

        threading.Thread(target=copy, daemon=True).start()

    @contextmanager
    def stalled(self):
        """Stop reading and fill the pipe, so that the server's very next write would block."""
        self._flowing.clear()
        # Opened anew, or the server's end would stop blocking too.
        filler = os.open(f"/proc/self/fd/{self.inlet}", os.O_WRONLY | os.O_NONBLOCK)
        try:
            for _ in range(2):  # the reader may still take one last piece
                with suppress(BlockingIOError):
                    while True:
                        os.write(filler, b" " * 4095 + b"\n")
                time.sleep(0.1)
            yield
        finally:
            os.close(filler)
            self._flowing.set()


class Faults:
    """Has a method for each of KINDS."""

    def __init__(self, server, log, files, rng):
        self.recoveries = []
        self._server, self._log, self._rng = server, log, rng
        self._burst = files * 3 // 2
        self._half_sent = []  # clients
        self._photo = Image.radial_gradient("L").resize((4000, 3000)).convert("RGB")

    def broken_rank(self):
        """Kill or stop one rank, and sometimes a second one while they restart."""
        server, rng = self._server, self._rng
        old = set(server.ranks())
        name, began, noticed = self._hit_a_rank(rng.choice([signal.SIGKILL, signal.SIGSTOP]))
        if rng.random() < 0.25:
            wait_until(lambda: len(set(server.ranks()) - old) == 2, "new ranks")
            second, *_ = self._hit_a_rank(rng.choice([signal.SIGKILL, signal.SIGSTOP]))
            name = f"{name}, then {second} of a starting rank"
        self._note_recovery(name, began, noticed)

    def request_burst(self):
        """More requests at once than the server has files. Each is served, or is told which limit it met."""
        with ExitStack() as stack:
            clients = [self._connect(stack, PROBE) for _ in range(self._burst)]
            for answer in map(read_answer, clients):
                refused = answer.status == 429 and "the limit is" in answer.text
                assert answer.status == 200 or refused, f"a request of a burst got {answer.text}"
        self._probe()

    def idle_burst(self):
        """More silent connections than the server has files. Meanwhile a rank must be started again."""
        with ExitStack() as stack:
            for _ in range(self._burst):
                self._connect(stack)
            name, began, noticed = self._hit_a_rank(signal.SIGKILL)
            self._note_recovery(f"{name} in a burst", began, noticed)
            self._probe()

    def half_sent(self):
        """Requests that stop in their headers or their body. Half of them stay until the round ends."""
        whole = request_bytes("/v1/completions", {"prompt": "a" * 100_000})
        with ExitStack() as stack:
            for _ in range(25):
                cuts = self._rng.randrange(60), self._rng.randrange(100, len(whole))
                self._half_sent += [connect(self._server.url, whole[:cut]) for cut in cuts]
                for cut in cuts:
                    self._connect(stack, whole[:cut])
            self._probe()

    def end_half_sent(self, wait):
        """Those that have an answer must have been refused. With `wait`, all must get one."""
        while self._half_sent:
            with self._half_sent.pop() as client:
                if wait or has_news(client):
                    answer = read_answer(client)
                    assert answer.status in (408, 429), f"a half-sent request got {answer.text}"

    def stalled_log(self):
        """Nobody reads the log, while requests give the server something to write."""
        with self._log.stalled():
            leaving = FIRST | {"prompt": [1], "max_tokens": 200, "ignore_eos": True, "stream": True}
            with connect(self._server.url, request_bytes("/v1/completions", leaving)) as client:
                client.recv(1)
            for _ in range(200):
                assert self._status(request_bytes("/v1/completions", {"prompt": None})) == 400
            self._probe()

    def abandoned_photos(self):
        """Twelve clients send four 12-megapixel photos each, and leave. One more stays, and is answered."""
        self._photo.save(file := io.BytesIO(), "jpeg")

        def request():
            # Bytes after a JPEG's end make it another file, which no cache knows.
            photos = [data_url(file.getvalue() + self._rng.randbytes(8), "jpeg") for _ in range(4)]
            messages = [{"role": "user", "content": content("chat", *photos, "Which?")}]
            return request_bytes("/v1/chat/completions", FIRST | {"messages": messages})

        with ExitStack() as stack:
            for _ in range(12):
                self._connect(stack, request())
            time.sleep(self._rng.uniform(0.05, 0.3))  # by now the first are being decoded
        self._probe()
        assert self._status(request()) == 200

    def _connect(self, stack, first_bytes=b""):
        return stack.enter_context(connect(self._server.url, first_bytes))

    def _status(self, request):
        with connect(self._server.url, request) as client:
            return read_answer(client).status

    def _probe(self):
        assert self._status(request_bytes("/health")) == 200
        wait_until(lambda: self._status(PROBE) == 200, "a new request to be served")

    def _hit_a_rank(self, fault):
        def restarts():
            return self._server.metrics()["candelabra:restarts_total"]

        before = restarts()
        self._rng.choice(self._server.ranks()).send_signal(fault)
        began = time.perf_counter()
        wait_until(lambda: restarts() > before, "a restart")
        return fault.name, began, time.perf_counter()

    def _note_recovery(self, name, began, noticed):
        wait_until(lambda: self._server.get("/health").status_code == 200, "health")
        self.recoveries.append(Recovery(name, noticed - began, time.perf_counter() - began))
