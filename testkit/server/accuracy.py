"""Compare the logprobs that a server reports with those of transformers in fp32."""

import random
from dataclasses import dataclass

import torch

BOUND = 0.08  # on the mean absolute error of logprobs
# A prompt of prose and code, for models with real weights.
TEXT = (
    "A lighthouse keeper on a northern island kept a log for thirty-one years. Each night she noted the "
    "wind, the state of the lamp and the ships that passed. In the winter of 1904 the supply boat failed to "
    "come, and she burned the furniture to keep the lens from icing.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Historians who read the log today are struck most by"
)


@dataclass
class Run:
    """What a server said about one prompt and its reply."""

    tokens: list[int]  # of both
    prompt_length: int
    logprobs: list[float]  # of every token after the first, or only of the reply
    cached: int  # tokens of the prompt

    def errors(self, oracle):
        """The mean error over the prompt, where it was scored, and over the reply."""
        wanted = logprobs_of(oracle, self.tokens)[-len(self.logprobs) :]
        errors = (torch.tensor(self.logprobs) - wanted).abs()
        replied = len(self.tokens) - self.prompt_length
        return [part.mean().item() for part in (errors[:-replied], errors[-replied:]) if len(part)]


@torch.no_grad()
def logprobs_of(oracle, tokens):  # of each token after the first
    ids = torch.tensor(tokens)
    return oracle(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(500), k=length)


def run(server, prompt, echo=True, max_tokens=32, **options):
    """One seeded reply. With `echo`, the prompt is scored too."""
    options |= {"logprobs": 0, "seed": 1, "temperature": 0.8, "ignore_eos": True, "return_token_ids": True}
    reply = server.complete(prompt, echo=echo, max_tokens=max_tokens, **options)
    [choice], usage = reply["choices"], reply["usage"]
    tokens = choice["prompt_token_ids"] + choice["token_ids"]
    logprobs = choice["logprobs"]["token_logprobs"][1 if echo else 0 :]  # a prompt's first token has none
    assert len(logprobs) == (len(tokens) - 1 if echo else max_tokens)
    return Run(tokens, usage["prompt_tokens"], logprobs, usage["prompt_tokens_details"]["cached_tokens"])


def check(result, oracle, label, bound=BOUND):
    errors = result.errors(oracle)
    print(f"{label}: mean logprob error {', '.join(f'{error:.4f}' for error in errors)}")
    assert max(errors) < bound
