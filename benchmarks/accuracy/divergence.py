"""How far a server's next-token distribution is from the 16-bit model's, measured over HTTP.

A server shows only its 20 likeliest tokens, so all others count as one. That makes the figure a lower bound
on the KL divergence, and the same one for any server.
"""

from collections import defaultdict
from math import exp, log
from pydoc_data.topics import topics
from statistics import mean

import httpx
import torch
import transformers

TOPICS = "class", "exceptions", "execmodel", "import"
LENGTH = 128  # tokens of each


class Reference:
    """The 16-bit model's distribution at each token of a few texts, from transformers."""

    @torch.no_grad()
    def __init__(self, name: str) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self._texts = [tokenizer.encode(topics[topic])[:LENGTH] for topic in TOPICS]
        self._chances = model(torch.tensor(self._texts)).logits.softmax(-1)
        self._ids = defaultdict(list)  # servers name tokens by their text
        for token in range(len(tokenizer)):
            self._ids[tokenizer.decode([token], clean_up_tokenization_spaces=False)].append(token)

    def divergence(self, url: str) -> float:
        terms = []
        with httpx.Client(base_url=url, timeout=600) as http:
            for tokens, chances in zip(self._texts, self._chances, strict=True):
                for length, true in enumerate(chances, 1):
                    top = _likeliest(http, tokens[:length])
                    pairs = [
                        (float(true[self._ids[text]].sum()), exp(top[text]))
                        for text in top
                        if self._ids[text]
                    ]
                    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
                    terms.append(sum(p * log(p / max(q, 1e-7)) for p, q in pairs if p > 0))
        return mean(terms)


def _likeliest(http: httpx.Client, prompt: list[int]) -> dict[str, float]:
    body = {"prompt": prompt, "max_tokens": 1, "logprobs": 20, "temperature": 0, "ignore_eos": True}
    logprobs = http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]["logprobs"]
    if "content" in logprobs:  # llama.cpp answers in the form of a chat
        return {each["token"]: each["logprob"] for each in reversed(logprobs["content"][0]["top_logprobs"])}
    return logprobs["top_logprobs"][0]
