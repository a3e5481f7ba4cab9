"""Candelabra beside llama.cpp: the same threads, both over HTTP, in alternating runs, without speculation.

scripts/python -m benchmarks.cpu.peer MODEL model-Q4_0.gguf --llama-server PATH --isq int8
"""

import argparse
import os
import re
from pathlib import Path
from statistics import median

from benchmarks.cpu.servers import CASES, candelabra, running
from candelabra.units import parse_size, show_size
from testkit.server.process import peak_memory

CONTEXT, CACHE = 8192, "512MiB"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("gguf")
    parser.add_argument("--llama-server", default="llama-server", help="built for this processor")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long-rounds", type=int, default=3, help="for the cases with long prompts")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--reference", help="the 16-bit model, to measure both sides' size and error against")
    parser.add_argument("--plot", type=Path, help="where to save a chart; needs matplotlib")
    args, flags = parser.parse_known_args()  # the rest is for Candelabra

    ours = candelabra(args.model, "--threads", args.threads, "--mtp", 0, "--lookup", 0, *flags)
    ours += ["--max-model-len", CONTEXT, "--cache-memory", CACHE]
    figures = {}

    def theirs(streams: int) -> list[object]:
        """The peer divides its context among its slots, and is fastest with no more of them than it needs."""
        limits = "-t", args.threads, "-np", streams, "-c", CONTEXT, "-cram", 0
        return [args.llama_server, "-m", args.gguf, *limits]

    with running(ours) as server:
        for name in args.cases:
            case = CASES[name]
            with running(theirs(case.streams)) as peer:
                clients = server.client, peer.client
                for client in clients:
                    client.measure(case.streams, 16, 4)  # to warm up
                rounds = [
                    [case.rate(client) for client in clients]
                    for _ in range(args.rounds if case.prompt_tokens < 1024 else args.long_rounds)
                ]
            rate, peer_rate = figures[name] = [median(side) for side in zip(*rounds, strict=True)]
            ratio = rate / peer_rate
            print(f"{name:16}{rate:8.1f} tokens/s, llama.cpp {peer_rate:8.1f}: {ratio:.2f}x", flush=True)
        [weights] = re.findall(r"([\d.]+ \w+) of weights", server.log)
        main_peak, rank_peak = (
            show_size(peak_memory(p)) for p in (server.process, *server.process.children())
        )
        print(
            f"weights {weights}, cache {CACHE}; peak memory {rank_peak}, and {main_peak} in the main process"
        )
        print(f"load average {os.getloadavg()[0]:.1f}")
        if args.reference:
            from benchmarks.accuracy.divergence import Reference

            reference = Reference(args.reference)
            with running(theirs(1)) as peer:
                for name, side, size in (
                    ("Candelabra", server, parse_size(weights)),
                    ("llama.cpp", peer, os.path.getsize(args.gguf)),
                ):
                    bits, divergence = 8 * size / reference.parameters, reference.divergence(side.url)
                    print(f"{name}: {bits:.2f} bits a weight, KL divergence {divergence:.3f}")
    if args.plot:
        plot(figures, args.plot)


def plot(figures: dict[str, list[float]], path: Path) -> None:
    from matplotlib import pyplot

    chart, axes = pyplot.subplots(
        1, len(figures), figsize=(2 * len(figures), 2.4), squeeze=False, layout="tight"
    )
    for axis, (name, rates) in zip(axes[0], figures.items(), strict=True):
        axis.bar_label(axis.bar(["Candelabra", "llama.cpp"], rates, color=["#c9821b", "#8a8f98"]), fmt="%.0f")
        axis.set(title=name, yticks=[], ylim=(0, 1.15 * max(rates)))
        axis.spines[["top", "right", "left"]].set_visible(False)
    axes[0, 0].set_ylabel("tokens/s")
    chart.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
