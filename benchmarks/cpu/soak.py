"""Queue requests on two CPU ranks that are killed and stopped, with clients leaving and too small a cache.

Every client that stays must get the text of a calm run (one with no fault), all pages and slots must come
back, and the main process must not grow. Everything stays on loopback.
"""

import argparse
import json
import random
import resource
import signal
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.request import Request, urlopen

import psutil

from candelabra.units import show_size
from testkit.server.process import ranks_flag, serve, wait_until
from testkit.small_models import small

FLAGS = *ranks_flag(2), "--max-num-seqs", 8, "--max-model-len", 256
TIGHT = "--cache-memory", "768KiB", "--max-restarts", 1000
# A model with both KV pages and state slots. The slots are small, so that the pages run out first.
HYBRID = small.QWEN3_5 | {"num_attention_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
LEAVING = 0.1  # the share of clients that leave in mid-reply
GROWTH = 0.1  # the share by which the main process may grow after the first round, as its allocator varies


class Recovery(NamedTuple):
    fault: str
    noticed: float  # seconds from the fault until the server logs a restart
    healthy: float  # and until /health answers 200 again


@dataclass
class Outcome:
    problems: list[str] = field(default_factory=list)
    recoveries: list[Recovery] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)  # of the main process, after each round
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
    with urlopen(request, timeout=3600) as response:
        events = (json.loads(line[5:]) for line in response if line.startswith(b"data: {"))
        return "".join(
            str(event) if "error" in event else event["choices"][0]["text"]
            for event in islice(events, patience)
        )


def break_a_rank(server, rng):
    """Kill or stop one rank, sometimes a second one while they restart, and time the recovery."""

    def restarts():
        return server.log().count("Restarting the ranks")

    def hit():
        fault, before = rng.choice([signal.SIGKILL, signal.SIGSTOP]), restarts()
        rng.choice(server.ranks()).send_signal(fault)
        began = time.perf_counter()
        wait_until(lambda: restarts() > before, "a restart")
        return fault.name, began, time.perf_counter()

    old = set(server.ranks())
    name, began, noticed = hit()
    if rng.random() < 0.25:
        wait_until(lambda: len(set(server.ranks()) - old) == 2, "new ranks")
        name = f"{name}, then {hit()[0]} of a starting rank"
    wait_until(lambda: server.get("/health").status_code == 200, "health")
    return Recovery(name, noticed - began, time.perf_counter() - began)


def run_round(server, bodies, calm, faults, rng, outcome):
    url = server.url
    patiences = [rng.randrange(8) if rng.random() < LEAVING else None for _ in bodies]
    with ThreadPoolExecutor(len(bodies)) as clients:
        replies = [clients.submit(ask, url, *client) for client in zip(bodies, patiences, strict=True)]
        try:
            for due in sorted(rng.sample(range(len(bodies) * 3 // 4), faults)):
                wait_until(lambda due=due: sum(reply.done() for reply in replies) >= due, "replies", 3600)
                outcome.recoveries.append(break_a_rank(server, rng))
        except BaseException:
            server.process.kill()  # or the clients would be waited for
            raise
    for body, patience, reply, wanted in zip(bodies, patiences, replies, calm, strict=True):
        if patience is not None:
            outcome.left += 1
        elif (text := reply.exception() or reply.result()) == wanted:
            outcome.same += 1
        else:
            outcome.problems.append(f"request {body['seed']} got {text!r}, and in the calm run {wanted!r}")

    wait_until(lambda: not server.get("/load").json()["server_load"], "the last request's end")
    metrics = server.metrics()
    for name in "vllm:kv_cache_usage_perc", "candelabra:slots_held":
        if metrics[name]:
            outcome.problems.append(f"with no request left, {name} is {metrics[name]}")
    outcome.restarts = int(metrics["candelabra:restarts_total"])
    outcome.preemptions = int(metrics["vllm:num_preemptions_total"])
    outcome.memory.append(psutil.Process(server.process.pid).memory_info().rss)


def soak(requests, rounds, faults, seed):
    rng, outcome = random.Random(seed), Outcome()
    bodies = make_bodies(requests, rng)
    with TemporaryDirectory() as folder:
        small.plain(Path(folder), "qwen3_5", text_config=HYBRID)
        with serve(folder, *FLAGS, "--cache-memory", "256MiB") as server, ThreadPoolExecutor(8) as clients:
            calm = list(clients.map(ask, [server.url] * requests, bodies))
        with serve(folder, *FLAGS, *TIGHT) as server:
            for _ in range(rounds):
                run_round(server, bodies, calm, faults, rng, outcome)
            if "Traceback" in server.log():
                outcome.problems.append(server.log())
    if not outcome.preemptions:
        outcome.problems.append("the cache was too large to force a preemption")
    if outcome.memory[-1] > outcome.memory[0] * (1 + GROWTH):
        outcome.problems.append("the main process grew")
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="queued at once")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--faults", type=int, default=5, help="in each round")
    parser.add_argument("--seed", type=int, default=0)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # each client holds a socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    outcome = soak(**vars(parser.parse_args()))

    print(f"{outcome.same} replies as in the calm run; {outcome.left} clients left")
    print(f"{outcome.restarts} faults survived; {outcome.preemptions} preemptions")
    print(f"the main process after each round: {', '.join(map(show_size, outcome.memory))}")
    for fault in sorted({recovery.fault for recovery in outcome.recoveries}):
        _, noticed, healthy = zip(*(each for each in outcome.recoveries if each.fault == fault), strict=True)
        print(f"{len(noticed)} x {fault}: noticed after {spread(noticed)}, healthy after {spread(healthy)}")
    sys.exit("\n".join(outcome.problems) or None)


def spread(seconds):
    return f"{statistics.median(seconds):.2f} s (at most {max(seconds):.2f})"


if __name__ == "__main__":
    main()
