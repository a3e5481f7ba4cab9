"""How chats fare while another key sends one long prompt and a batch of requests.

python -m benchmarks.cpu.fairness MODEL --isq int8                    # this checkout
python -m benchmarks.cpu.fairness MODEL --isq int8 --checkout OTHER   # another
python -m benchmarks.cpu.fairness model.gguf --llama-server PATH
"""

import argparse
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median

from benchmarks.checkout import THIS_CHECKOUT, Checkout
from benchmarks.cpu.servers import running
from candelabra.cli.load_generator import WORDS, Client, TimedReply

BATCH_KEY, CHAT_KEY = "batch", "chat"
ROWS = 32
CHAT, BATCH_REQUEST = (32, 32), (64, 32)  # tokens of the prompt, and of the reply
LONG_REPLY = 16


def prompt(tokens: int) -> str:
    return " ".join(random.choices(WORDS.split(), k=tokens))


def first_token(reply: TimedReply) -> float:
    return reply.arrivals[0] - reply.sent


def gaps(replies: list[TimedReply]) -> list[float]:
    return sorted(later - earlier for reply in replies for earlier, later in pairwise(reply.arrivals))


def measure(url: str, args: argparse.Namespace) -> None:
    """Chats come at fixed times, whether or not the last has been answered, so all servers do the same."""
    batch, chat = Client(url, key=BATCH_KEY), Client(url, key=CHAT_KEY)
    random.seed(0)
    idle = [chat.complete(prompt(CHAT[0]), CHAT[1]) for _ in range(6)][1:]  # the first warms up
    with ThreadPoolExecutor(1 + args.batch + args.chats) as clients:
        start = time.perf_counter()
        work = [clients.submit(batch.complete, prompt(args.long_prompt), LONG_REPLY)]
        time.sleep(0.5)  # so that it is the first in line
        length, reply = BATCH_REQUEST
        work += [clients.submit(batch.complete, prompt(length), reply) for _ in range(args.batch)]
        asked = []
        for _ in range(args.chats):
            time.sleep(args.every)
            asked.append(clients.submit(chat.complete, prompt(CHAT[0]), CHAT[1]))
    (long, *others), chats = ([future.result() for future in futures] for futures in (work, asked))

    replies = [long, *others, *chats]
    seconds = max(reply.arrivals[-1] for reply in replies) - start
    tokens = sum(reply.prompt_tokens + reply.tokens for reply in replies)
    waits, pauses = sorted(map(first_token, chats)), gaps(chats)
    print(f"chat's first token, idle     {median(map(first_token, idle)):8.2f} s")
    print(f"chat's first token, loaded   {median(waits):8.2f} s, at worst {waits[-1]:.2f}")
    p99 = pauses[len(pauses) * 99 // 100]
    print(f"chat's gap between tokens    {median(pauses):8.2f} s, p99 {p99:.2f}, at worst {pauses[-1]:.2f}")
    print(f"long prompt's first token    {first_token(long):8.1f} s")
    print(f"batch done                   {max(reply.arrivals[-1] for reply in others) - start:8.1f} s")
    print(f"throughput                   {tokens / seconds:8.1f} tokens/s: {tokens:,} in {seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--checkout", default=THIS_CHECKOUT)
    parser.add_argument("--llama-server", help="measure this instead")
    parser.add_argument("--long-prompt", type=int, default=16_000, help="tokens")
    parser.add_argument("--batch", type=int, default=200, help="requests")
    parser.add_argument("--chats", type=int, default=12)
    parser.add_argument("--every", type=float, default=12, help="seconds from one chat to the next")
    args, flags = parser.parse_known_args()  # the rest is for the server

    context = 2 * args.long_prompt
    environment = None
    if args.llama_server:  # with one pool for all slots, as ours has
        command = [args.llama_server, "-m", args.model, "-t", os.cpu_count(), "-cram", 0]
        command += ["-np", ROWS, "-c", context, "--kv-unified"]
    else:
        checkout = Checkout(args.checkout)
        command, environment = [*checkout.command, "--m", args.model], checkout.environment
        command += ["--max-num-seqs", ROWS, "--max-model-len", context, "--mtp", 0, "--lookup", 0]
    with running(
        [*command, "--api-key", f"{BATCH_KEY},{CHAT_KEY}", *flags], environment, key=CHAT_KEY
    ) as server:
        measure(server.url, args)


if __name__ == "__main__":
    main()
