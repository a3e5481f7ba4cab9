"""Labels' probabilities, and replies to token ids, against transformers and through the server."""

import math

import httpx
import pytest
import torch

from testkit.server import accuracy
from testkit.server.process import ranks_flag, serve

QUERY = accuracy.random_prompt(50)
ITEMS = [accuracy.random_prompt(length, seed=length) for length in (0, 1, 2, 3, 5, 8, 13, 21)]


@pytest.mark.slow
def test_scores_and_generated_tokens_on_two_ranks(small_qwen):
    oracle = small_qwen.oracle()
    with torch.no_grad():
        wanted = torch.stack([oracle(torch.tensor([QUERY + item])).logits[0, -1] for item in ITEMS])
    wanted = wanted.log_softmax(-1)
    best = wanted.topk(20).indices
    unlikely = [token for token in range(wanted.shape[1]) if token not in best]
    labels = [unlikely[0], unlikely[-1], *unlikely[1:-1:9]]  # of both ranks' shares of the vocabulary

    with (
        serve(
            small_qwen.folder, *ranks_flag(2), "--max-num-batched-tokens", 40, "--max-num-seqs", 4
        ) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=300) as http,
    ):

        def error(labels, apply_softmax):
            body = {"query": QUERY, "items": ITEMS, "label_token_ids": labels, "apply_softmax": apply_softmax}
            got = [
                math.log(entry["score"])
                for entry in http.post("/generative_scoring", json=body).json()["data"]
            ]
            among = wanted[:, labels].log_softmax(-1) if apply_softmax else wanted[:, labels]
            return (torch.tensor(got) - among[:, 0]).abs().mean().item()

        errors = [error(labels[n:], apply_softmax) for n in range(4) for apply_softmax in (False, True)]
        print(f"mean error of a score's logarithm: {sum(errors) / len(errors):.4f}")
        assert sum(errors) / len(errors) < accuracy.BOUND
        assert (wanted[:, labels[0]] - wanted[:, labels[1]]).abs().mean() > 2 * accuracy.BOUND

        request = {"prompt": QUERY, "seed": 1, "max_tokens": 32, "logprobs": 0, "ignore_eos": True}
        [rendered] = http.post("/v1/completions/render", json=request).json()
        [choice] = http.post("/inference/v1/generate", json=rendered).json()["choices"]
        assert (
            choice["token_ids"]
            == server.complete(**request, return_token_ids=True)["choices"][0]["token_ids"]
        )
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    accuracy.check(accuracy.Run(QUERY + choice["token_ids"], len(QUERY), logprobs, 0), oracle, "generate")
