"""What a setting is worth: two Candelabra servers that differ in it, measured over HTTP in alternating runs.

scripts/python -m benchmarks.cpu.settings lookup MODEL --isq int8
scripts/python -m benchmarks.cpu.settings ranks MODEL --isq int8
"""

import argparse
import inspect
import statistics
from difflib import SequenceMatcher

import httpx

from benchmarks.cpu.servers import Running, candelabra, running

SIDES = {  # for each trial, the flags of its two servers
    "lookup": ([], ["--lookup", 0]),
    "ranks": (["--d", "0,1", "--threads", 1, "--lookup", 0], ["--threads", 2, "--lookup", 0]),
}
ASKS = "Explain", "Write a short story about", "Give a beginner advice on", "Describe the history of"
QUESTIONS = [f"{ask} {topic}." for ask in ASKS for topic in ("lighthouses", "bread", "the tides", "chess")]
FILE = "\n\n".join(map(inspect.getsource, [statistics.median, statistics.median_low, statistics.median_high]))
OLD, NEW = "StatisticsError", "ValueError"


def render(server: Running, text: str) -> str:
    body = {"messages": [{"role": "user", "content": text}]}
    tokens = httpx.post(f"{server.url}/tokenize", json=body).json()["tokens"]
    return httpx.post(f"{server.url}/detokenize", json={"tokens": tokens}).json()["prompt"]


def copying(server: Running) -> tuple[str, int]:
    """A prompt that asks for an edited copy of a file, and the length of the copy in tokens.

    The timed runs stop at that length: past its end a model repeats itself, which is too easy to draft.
    """
    opening = "\n".join(FILE.splitlines()[:2])
    ask = f"```python\n{FILE}```\n\nChange `{OLD}` to `{NEW}` in this file. Change nothing else."
    prompt = f"{render(server, ask)}```python\n{opening}"
    body = {"prompt": prompt, "max_tokens": 1000, "temperature": 0, "stop": "```"}
    reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=600).json()
    copy, length = opening + reply["choices"][0]["text"], reply["usage"]["completion_tokens"]
    likeness = SequenceMatcher(None, FILE.replace(OLD, NEW), copy, autojunk=False).ratio()
    print(f"the copy has {length} tokens, and is {likeness:.0%} like the right one")
    return prompt, length


def compare(
    name: str, servers: list[Running], prompts: list[str], length: int, rounds: int, **options
) -> None:
    rates = [
        [
            server.client.measure_prompts(prompts, length, seed=seed, **options).throughput
            for server in servers
        ]
        for seed in range(1 + rounds)
    ][1:]  # the first round fills the prefix cache
    first, second = map(statistics.median, zip(*rates, strict=True))
    ratio = statistics.median(one / other for one, other in rates)
    print(f"{name}: {first:.1f} against {second:.1f} tokens/s, {ratio:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trial", choices=SIDES)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()  # the rest is for both servers
    one, other = (candelabra(args.model, "--cache-memory", "512MiB", *flags, *s) for s in SIDES[args.trial])
    with running(one) as first, running(other) as second:
        both, chats = [first, second], [render(first, question) for question in QUESTIONS]
        # One stream gets more rounds: they are quick, and the difference is smaller than the noise of one.
        compare("chat", both, chats[:1], 128, 4 * args.rounds, temperature=0.7)
        if args.trial == "lookup":
            compare("16 streams of chat", both, chats, 96, args.rounds, temperature=0.7)
            prompt, length = copying(first)
            compare("copying a file with small edits", both, [prompt], length, args.rounds)


if __name__ == "__main__":
    main()
