"""What a setting is worth: two Candelabra servers that differ in it, measured over HTTP in alternating runs.

scripts/python -m benchmarks.settings lookup MODEL --isq int8
scripts/python -m benchmarks.settings ranks MODEL --isq int8
"""

import argparse
import bisect
import inspect
from statistics import median

import httpx

from benchmarks.servers import Running, candelabra, running

QUESTIONS = [
    f"{ask} {topic}."
    for ask in (
        "Explain",
        "Write a short story about",
        "Give a beginner advice on",
        "Describe the history of",
    )
    for topic in ("lighthouses", "baking bread", "the tides", "chess")
]
FILE = inspect.getsource(bisect.bisect_right) + "\n\n" + inspect.getsource(bisect.bisect_left)
EDIT = "Rename `mid` to `middle` in this file. Change nothing else, and keep every comment."
COPY = f"{EDIT}\n\n```python\n{FILE}```"
# The two servers' flags. Then for each case: the user's messages, how the replies begin, and their length.
TRIALS = {
    "lookup": (
        [],
        ["--lookup", 0],
        {
            "copying a file with small edits": ([COPY], f"```python\n{FILE.splitlines()[0]}\n", 384),
            "chat": (QUESTIONS[:1], "", 192),
            "16 streams of chat": (QUESTIONS, "", 96),
        },
    ),
    "ranks": (
        ["--d", "0,1", "--threads", 1, "--lookup", 0],
        ["--threads", 2, "--lookup", 0],
        {"2 ranks of 1 thread against 1 rank of 2": (QUESTIONS[:1], "", 192)},
    ),
}


def render(server: Running, text: str) -> str:
    body = {"messages": [{"role": "user", "content": text}]}
    tokens = httpx.post(f"{server.url}/tokenize", json=body).json()["tokens"]
    return httpx.post(f"{server.url}/detokenize", json={"tokens": tokens}).json()["prompt"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trial", choices=TRIALS)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()  # the rest is for both servers
    *sides, cases = TRIALS[args.trial]
    commands = [candelabra(args.model, "--cache-memory", "512MiB", *flags, *side) for side in sides]
    with running(commands[0]) as first, running(commands[1]) as second:
        for name, (messages, opening, length) in cases.items():
            prompts = [render(first, message) + opening for message in messages]
            rates = []
            for seed in range(1 + args.rounds):  # the first fills the prefix cache
                options = {} if opening else {"temperature": 0.7, "seed": seed}
                figures = [s.client.measure_prompts(prompts, length, **options) for s in (first, second)]
                rates.append([each.throughput for each in figures])
            a, b = (median(side) for side in zip(*rates[1:], strict=True))
            print(
                f"{name}: {a:.1f} against {b:.1f} tokens/s, {median(x / y for x, y in rates[1:]):.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
