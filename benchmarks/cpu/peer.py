"""Candelabra beside llama.cpp and its forks: the same GGUF file and threads, over HTTP, without drafts.

scripts/python -m benchmarks.cpu.peer FILE.gguf --peer llama.cpp PATH --peer ik_llama.cpp "PATH -rtr"
"""

import argparse
import os
import re
import shlex
from contextlib import ExitStack
from math import inf
from pathlib import Path
from statistics import median

import httpx

from benchmarks.cpu.roofline import read_bandwidth
from benchmarks.cpu.servers import CASES, Running, Workload, candelabra, running
from candelabra.errors import CandelabraError
from candelabra.pretrained.gguf.header import read_header
from candelabra.units import show_size
from testkit.server.process import peak_memory

CONTEXT, CACHE = 8192, "640MiB"


def bytes_read_by_a_token(path: Path) -> float:
    """Every tensor of the file, but only the chosen experts, and the embedding only if it is the head too."""
    with path.open("rb") as file:
        header = read_header(file.read(64 << 20), path, path.stat().st_size)
    prefix = header.values["general.architecture"]
    used, experts = (header.values.get(f"{prefix}.expert_{key}") for key in ("used_count", "count"))
    return sum(
        info.nbytes * (used / experts if "_exps." in name else 1)
        for name, info in header.tensors.items()
        if name != "token_embd.weight" or "output.weight" not in header.tensors
    )


def sample_reply(server: Running) -> str:
    """A peer that computes nonsense may well be fast."""
    body = {"prompt": "The capital of France is", "max_tokens": 12, "temperature": 0}
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=None).json()["choices"][0]["text"]


def rate_or_zero(case: Workload, side: str, server: Running) -> float:
    try:
        return case.rate(server.client)
    except CandelabraError as error:
        print(f"{side} failed: {error}")
        return 0.0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("gguf", type=Path)
    parser.add_argument(
        "--peer",
        nargs=2,
        action="append",
        required=True,
        metavar=("NAME", "COMMAND"),
        help="a llama-server that was built for this processor, with any flags",
    )
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES)[:3])
    parser.add_argument("--reference", help="the 16-bit model, to measure each side's error against")
    args, flags = parser.parse_known_args()  # the rest is for Candelabra

    def peer(command: str, streams: int) -> list[object]:
        """A peer divides its context among its slots, and is fastest with no more of them than it needs."""
        limits = "-t", args.threads, "-np", streams, "-c", CONTEXT, "-cram", 0
        return [*shlex.split(command), "-m", args.gguf, *limits]

    own = "--threads", args.threads, "--mtp", 0, "--lookup", 0, "--max-model-len", CONTEXT
    with running(candelabra(args.gguf, *own, "--cache-memory", CACHE, *flags)) as ours:
        for index, name in enumerate(args.cases):
            case = CASES[name]
            with ExitStack() as stack:
                servers = {"Candelabra": ours}
                for side, command in args.peer:
                    servers[side] = stack.enter_context(running(peer(command, case.streams)))
                for side, server in servers.items():
                    if not index:
                        print(f"{side} answers {sample_reply(server)!r}")
                    rate_or_zero(Workload(case.streams, 4, 2, "throughput"), side, server)  # to warm up
                rounds = [[rate_or_zero(case, *each) for each in servers.items()] for _ in range(args.rounds)]
            rates = dict(zip(servers, map(median, zip(*rounds, strict=True)), strict=True))
            ratios = [own / max(others) if any(others) else inf for own, *others in rounds]
            sides = ", ".join(f"{side} {rate:.1f}" for side, rate in rates.items())
            spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
            print(f"{name}: {sides} tokens/s; {median(ratios):.2f} times the best ({spread})", flush=True)
            if name == "decode":
                rate = rates["Candelabra"] * bytes_read_by_a_token(args.gguf)
                bandwidth = read_bandwidth(args.threads)
                print(f"  {rate / 1e9:.1f} of {bandwidth / 1e9:.1f} GB/s: {rate / bandwidth:.0%}")
        [weights] = re.findall(r"([\d.]+ \w+) of weights", ours.log)
        main_peak, rank_peak = (show_size(peak_memory(p)) for p in (ours.process, *ours.process.children()))
        print(f"weights {weights}, cache {CACHE}; peak {rank_peak}, and {main_peak} in the main process")
        if args.reference:
            from benchmarks.accuracy.divergence import Reference

            reference = Reference(args.reference)
            print(f"KL divergence: Candelabra {reference.divergence(ours.url):.4f}")
            for side, command in args.peer:
                with running(peer(command, 1)) as server:
                    print(f"KL divergence: {side} {reference.divergence(server.url):.4f}")


if __name__ == "__main__":
    main()
