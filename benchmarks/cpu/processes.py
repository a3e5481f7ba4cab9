"""Measure the server's processes at full size: `python -m benchmarks.cpu.processes TRIAL`."""

import argparse
import os
import statistics
import time
from tempfile import TemporaryDirectory

import psutil

from candelabra.units import show_size
from testkit.server.memory import growth_while_scoring
from testkit.server.process import SMOL, ranks_flag, serve, serve_twins


def idle(model, seconds=30):
    with serve(model, *ranks_flag(4)) as server:
        server.complete("Hello", max_tokens=4)
        family = [psutil.Process(server.process.pid), *server.ranks()]
        for process in family:
            process.cpu_percent()
        time.sleep(seconds)
        shares = ", ".join(f"{process.cpu_percent():.1f}%" for process in family)
    print(f"idle for {seconds} s, of one core: {shares} (the main process, then four ranks)")


def start(model, cache):
    """Seconds from launch to the first HTTP answer and to the first token; then those that the first request
    took, and that a later one takes."""
    launched, environment = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": cache}
    with serve(model, "--disable-prefix-cache", ready=False, env=environment) as server:
        server.get("/health")
        answered = time.perf_counter() - launched
        server.wait_for_log("is ready after")
        ready, times = time.perf_counter() - launched, []
        for _ in range(10):
            began = time.perf_counter()
            server.complete("Hello", max_tokens=1)
            times.append(time.perf_counter() - began)
    return answered, ready + times[0], times[0], statistics.median(times[1:])


def starts(model, rounds=7):
    """A cold start has an empty cache of resolved checkpoints. The weights are in the page cache for both."""
    found = {"cold": [], "warm": []}
    for _ in range(rounds):
        with TemporaryDirectory() as cache:
            for times in found.values():
                times.append(start(model, cache))
    for kind, times in found.items():
        answered, token, first, later = map(statistics.median, zip(*times, strict=True))
        print(
            f"{kind}: HTTP answers after {answered:.2f} s, and the first token comes after {token:.2f} s; "
            f"that request took {1000 * first:.0f} ms, the next nine {1000 * later:.0f} ms"
        )


def many_twins(model, rounds=20):
    for _ in range(rounds):
        with serve_twins(model) as (one, other):
            one.complete("Hello", max_tokens=4)
            one.process.terminate()
            one.process.wait()
            other.complete("Hello", max_tokens=4)
            assert "Restarting" not in other.log()
    print(f"both of two servers served, {rounds} times in {rounds}")


def logprobs(_model):
    """It makes a model of its own, with a large vocabulary."""
    growth = growth_while_scoring(50, 4000)
    print(f"50 prompts of 4,000 tokens were scored, and the rank grew by {show_size(growth)}")


def main():
    trials = {"idle": idle, "starts": starts, "twins": many_twins, "logprobs": logprobs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("--model", default=SMOL)
    args = parser.parse_args()
    trials[args.trial](args.model)


if __name__ == "__main__":
    main()
