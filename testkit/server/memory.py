"""Measure what prompt logprobs add to a rank's memory."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from testkit.configs.sizes import QWEN
from testkit.server.process import peak_memory, serve
from testkit.small_models import small

VOCAB = QWEN["vocab_size"]


def growth_while_scoring(count: int, length: int) -> int:
    """By how many bytes a rank's peak memory grows while it gives the logprobs of `count` prompts at once."""
    sizes = {"vocab_size": VOCAB, "hidden_size": 64, "max_position_embeddings": 8192}
    with TemporaryDirectory() as folder:
        small.plain(Path(folder), "mistral", **sizes)
        with serve(folder, "--cache-memory", "32MiB") as server, ThreadPoolExecutor(count) as clients:

            def score(seed):
                prompt = random.Random(seed).choices(range(500), k=length)
                [choice] = server.complete(prompt, echo=True, logprobs=1, max_tokens=1)["choices"]
                return len(choice["logprobs"]["token_logprobs"])

            [rank] = server.ranks()
            Path(f"/proc/{rank.pid}/clear_refs").write_text("5")  # forget the peak of loading
            before = peak_memory(rank)
            assert list(clients.map(score, range(count))) == [length + 1] * count
            assert server.ranks() == [rank]
            return peak_memory(rank) - before
