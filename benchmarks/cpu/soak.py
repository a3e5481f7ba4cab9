"""Queue requests on two CPU ranks with too small a cache, while one fault follows another (soak_faults.py).

Every client that stays must get the text of a calm run (one with no fault), all pages and slots must come
back, and the main process must neither grow nor keep files. Everything stays on loopback.
"""

import argparse
import json
import random
import resource
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import psutil

from benchmarks.cpu.soak_faults import KINDS, Faults, LogPipe, Recovery
from candelabra.api import idle_memory
from candelabra.units import parse_size, show_size
from testkit.server.process import COMMAND, ranks_flag, serve, wait_until
from testkit.server.raw_clients import with_file_limit
from testkit.small_models import small

FLAGS = *ranks_flag(2), "--max-num-seqs", 8, "--max-model-len", 256
FLAGS += "--mm-processor-kwargs", '{"max_pixels": 16384}'  # so that four photos fit in the context
TIGHT = "--cache-memory", "768KiB", "--max-restarts", 1000
# A model with both KV pages and state slots. The slots are small, so that the pages run out first.
HYBRID = small.QWEN3_5 | {"num_attention_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
LEAVING = 0.1  # the share of clients that leave in mid-reply
LEAST_OPEN = 64  # requests, when a fault begins
GROWTH = 0.1  # the share by which the main process may grow after the first round, as its allocator varies
SPARE_FILES = 4  # the watchdog opens one for a moment, and the last probe's connection may not have closed


@dataclass
class Outcome:
    problems: list[str] = field(default_factory=list)
    faults: Counter[str] = field(default_factory=Counter)  # survived, by kind
    recoveries: list[Recovery] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)  # of the main process, after each round
    files: list[int] = field(default_factory=list)  # its open files, likewise
    peak_memory: int = 0  # of the main process and the ranks together
    same: int = 0  # replies equal to those of the calm run
    left: int = 0  # clients that left
    restarts: int = 0
    preemptions: int = 0


def make_bodies(count, rng):
    starts = [rng.choices(range(500), k=rng.randint(1, 24)) for _ in range(8)]  # for the prefix cache
    return [
        {
            "prompt": rng.choice(starts) + rng.choices(range(500), k=rng.randint(1, 16)),
            "max_tokens": rng.randint(4, 96),
            "temperature": rng.choice([0, 1]),
            "presence_penalty": rng.choice([0, 1]),
            "seed": seed,
            "stream": True,
        }
        for seed in range(count)
    ]


def ask(url, body, patience=None):
    """The streamed text. A client with a `patience` leaves after that many events."""
    request = Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    while True:
        try:
            with urlopen(request, timeout=3600) as response:
                events = (json.loads(line[5:]) for line in response if line.startswith(b"data: {"))
                return "".join(
                    str(event) if "error" in event else event["choices"][0]["text"]
                    for event in islice(events, patience)
                )
        except HTTPError as refusal:
            if refusal.code != 429:
                raise
            time.sleep(int(refusal.headers["Retry-After"]))  # it came during a burst, and does as SDKs do


@contextmanager
def cap_memory(server, cap, outcome):
    """Kill the server, as a container would, once its processes together have more than `cap` bytes resident.

    They are measured ten times a second. Pages that they share count once for each.
    """
    done = threading.Event()

    def watch():
        while not done.wait(0.1) and outcome.peak_memory <= cap:
            with suppress(psutil.NoSuchProcess):
                family = psutil.Process(server.process.pid), *server.ranks()
                outcome.peak_memory = max(outcome.peak_memory, sum(each.memory_info().rss for each in family))
        if outcome.peak_memory > cap:
            outcome.problems.append(f"killed at {show_size(outcome.peak_memory)}, which is past the cap")
            server.process.kill()

    with ThreadPoolExecutor(1) as thread:
        watching = thread.submit(watch)
        try:
            yield
        finally:
            done.set()
            watching.result()


def run_round(server, bodies, calm, faults, kinds, rng, outcome):
    """`calm` has the text for each body's seed."""
    sent = []  # (body, patience, reply)

    def send(bodies):
        for body in bodies:
            patience = rng.randrange(8) if rng.random() < LEAVING else None
            sent.append((body, patience, clients.submit(ask, server.url, body, patience)))

    def count_done():
        return sum(reply.done() for *_, reply in sent)

    with ThreadPoolExecutor(len(bodies)) as clients:
        send(bodies)
        try:
            dues = sorted(rng.sample(range(len(bodies) * 3 // 4), len(kinds)))
            for due, kind in zip(dues, kinds, strict=True):
                wait_until(lambda due=due: count_done() >= due, "replies", 3600)
                # The queue may have run dry during the last fault, and this one must meet open requests too.
                send(rng.choices(bodies, k=max(0, LEAST_OPEN - (len(sent) - count_done()))))
                getattr(faults, kind)()
                outcome.faults[kind] += 1
        except BaseException:
            server.process.kill()  # or the clients would be waited for
            raise
    for body, patience, reply in sent:
        if patience is not None:
            outcome.left += 1
        elif (text := reply.exception() or reply.result()) == (wanted := calm[body["seed"]]):
            outcome.same += 1
        else:
            outcome.problems.append(f"request {body['seed']} got {text!r}, and in the calm run {wanted!r}")


def take_stock(server, outcome):
    """Once all clients have gone, note what the server still holds."""
    main = psutil.Process(server.process.pid)
    wait_until(lambda: not server.get("/load").json()["server_load"], "the last request's end")
    if outcome.files:
        wait_until(lambda: main.num_fds() <= outcome.files[0] + SPARE_FILES, "files to be closed", 30)
    else:
        wait_until(lambda: not any(each.raddr for each in main.net_connections()), "connections to close", 30)
    outcome.files.append(main.num_fds())
    metrics = server.metrics()
    for name in "vllm:kv_cache_usage_perc", "candelabra:slots_held":
        if metrics[name]:
            outcome.problems.append(f"with no request left, {name} is {metrics[name]}")
    outcome.restarts = int(metrics["candelabra:restarts_total"])
    outcome.preemptions = int(metrics["vllm:num_preemptions_total"])
    time.sleep(2 * idle_memory.EVERY)  # in which it gives back what it no longer uses
    outcome.memory.append(main.memory_info().rss)


def deal(kinds, rng):
    """The kinds without end, shuffled so that each comes once before any comes again."""
    while True:
        yield from rng.sample(kinds, len(kinds))


def soak(requests, rounds, faults, kinds, files, memory_cap, seed):
    rng, outcome = random.Random(seed), Outcome()
    bodies, deck = make_bodies(requests, rng), deal(kinds, rng)
    with TemporaryDirectory() as folder:
        small.plain(Path(folder), "qwen3_5", text_config=HYBRID)
        with serve(folder, *FLAGS, "--cache-memory", "256MiB") as server, ThreadPoolExecutor(8) as clients:
            calm = list(clients.map(ask, [server.url] * requests, bodies))
        log, command = LogPipe(), with_file_limit(files, COMMAND)
        with serve(folder, *FLAGS, *TIGHT, command=command, ready=False, stderr=log.inlet) as server:
            log.copy_to(server.log_path)
            server.wait_for_log("is ready after")
            trouble = Faults(server, log, files, rng)
            try:
                with cap_memory(server, memory_cap, outcome):
                    for number in range(1, rounds + 1):
                        run_round(server, bodies, calm, trouble, list(islice(deck, faults)), rng, outcome)
                        trouble.end_half_sent(wait=number == rounds)
                        take_stock(server, outcome)
                        print(f"round {number} of {rounds} is done", file=sys.stderr)
            except Exception as error:
                error.add_note("\n".join(outcome.problems[:10]))
                raise
            outcome.recoveries = trouble.recoveries
            if "Traceback" in server.log():
                outcome.problems.append(server.log())
    if not outcome.preemptions:
        outcome.problems.append("the cache was too large to force a preemption")
    first, last = outcome.memory[0], outcome.memory[-1]
    if last > first * (1 + GROWTH):
        outcome.problems.append(f"the main process grew from {show_size(first)} to {show_size(last)}")
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="queued at once")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--faults", type=int, default=len(KINDS), help="in each round")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="of faults")
    parser.add_argument("--files", type=int, default=2048, help="that the server may open")
    parser.add_argument("--memory-cap", type=parse_size, default="2GiB", help="for all its processes")
    parser.add_argument("--seed", type=int, default=0)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # each client holds a socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    outcome = soak(**vars(parser.parse_args()))

    print(f"{outcome.same} replies as in the calm run; {outcome.left} clients left")
    print(f"{outcome.faults.total()} faults survived: {dict(outcome.faults)}")
    print(f"{outcome.restarts} restarts; {outcome.preemptions} preemptions")
    print(f"all processes at their peak: {show_size(outcome.peak_memory)}")
    print(f"the main process after each round: {', '.join(f'{size >> 20} MiB' for size in outcome.memory)}")
    print(f"its open files: {', '.join(map(str, outcome.files))}")
    for fault in sorted({recovery.fault for recovery in outcome.recoveries}):
        _, noticed, healthy = zip(*(each for each in outcome.recoveries if each.fault == fault), strict=True)
        print(f"{len(noticed)} x {fault}: noticed after {spread(noticed)}, healthy after {spread(healthy)}")
    sys.exit("\n".join(outcome.problems) or None)


def spread(seconds):
    return f"{statistics.median(seconds):.2f} s (at most {max(seconds):.2f})"


if __name__ == "__main__":
    main()
