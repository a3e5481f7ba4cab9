"""Candelabra beside llama.cpp: the same threads, both over HTTP, in alternating runs, without speculation.

scripts/python -m benchmarks.peer MODEL model-Q4_0.gguf --llama-server PATH --isq int8
"""

import argparse
import json
import os
import re
from pathlib import Path
from statistics import median

from benchmarks.servers import candelabra, peak_memory, running
from candelabra.units import show_size

# Streams, prompt tokens, reply tokens, and the figure to compare.
CASES = {
    "decode": (1, 16, 128, "decode"),
    "prefill 512": (1, 512, 1, "prefill"),
    "16 streams": (16, 16, 64, "throughput"),
    "prefill 4096": (1, 4096, 1, "prefill"),
    "decode at 8192": (1, 8192 - 96, 64, "decode"),
}
CONTEXT = 8192


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("gguf")
    parser.add_argument("--llama-server", default="llama-server", help="built for this processor")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--json", type=Path, help="where to save the figures")
    args, flags = parser.parse_known_args()  # the rest is for Candelabra

    ours = candelabra(args.model, "--threads", args.threads, "--mtp", 0, "--lookup", 0, *flags)
    ours += ["--max-model-len", CONTEXT, "--cache-memory", "512MiB"]
    figures = {}
    with running(ours) as server:
        for name in args.cases:
            streams, prompt, reply, figure = CASES[name]
            # The peer divides its context among its slots, and is fastest with no more than it needs.
            theirs = [args.llama_server, "-m", args.gguf, "-t", args.threads, "-np", streams, "-c", CONTEXT]
            with running([*theirs, "--cache-ram", 0]) as peer:
                clients = server.client, peer.client
                for client in clients:
                    client.measure(streams, 16, 4)
                rounds = [
                    [getattr(client.measure(streams, prompt, reply), figure) for client in clients]
                    for _ in range(args.rounds)
                ]
            a, b = figures[name] = [median(side) for side in zip(*rounds, strict=True)]
            print(f"{name:16}{a:8.1f} tokens/s, llama.cpp {b:8.1f}: {a / b:.2f}x", flush=True)
        print(*re.findall(r"rank \d+: .* of cache", server.log), sep="\n")
        peaks = [show_size(peak_memory(process)) for process in (server.process, *server.process.children())]
        print(f"peak memory of each process: {', '.join(peaks)}; load average {os.getloadavg()[0]:.1f}")
    if args.json:
        args.json.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
