"""How long a step will take, learnt from how long the earlier ones took."""

from operator import mul
from typing import NamedTuple

LEARNING_RATE = 0.5
MOST_SURPRISE = 4  # a step can be delayed by any amount, so its time counts as off by this factor at most


class Work(NamedTuple):
    """The things that a step's time grows with."""

    steps: float = 0  # reading the weights
    decodes: float = 0
    decode_context: float = 0  # tokens of the KV cache that they read
    prompt_tokens: float = 0
    prompt_attention: float = 0  # pairs of such a token and an earlier one
    scored_tokens: float = 0  # prompt tokens and labels that need logits
    image_tokens: float = 0  # in the vision tower
    image_attention: float = 0

    def plus(self, other: "Work") -> "Work":
        return Work(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


def prompt_work(start: int, count: int, is_scored: bool) -> Work:
    attention = count * (start + count / 2)
    return Work(prompt_tokens=count, prompt_attention=attention, scored_tokens=count * is_scored)


def image_work(tokens: int, share: float) -> Work:
    """Of this share of the encoding of an image."""
    return Work(image_tokens=tokens * share, image_attention=tokens * tokens * share)


# In proportion to a prompt token. Any guess will do that is right within a few times.
FIRST_GUESS = Work(16, 1, 1 / 1024, 1, 1 / 4096, 1 / 4, 4, 1 / 256)


class StepCostModel:
    """A price in seconds for each kind of work. Until a step has been timed, all work is free."""

    def __init__(self) -> None:
        self._prices = [0.0] * len(FIRST_GUESS)

    def seconds(self, work: Work) -> float:
        total: float = sum(map(mul, self._prices, work))
        return total

    def observe(self, work: Work, seconds: float) -> None:
        """Each price takes the blame for an error by its share of the step, and so stays above zero."""
        if not seconds:
            return
        if not (expected := self.seconds(work)):
            scale = seconds / sum(map(mul, FIRST_GUESS, work))
            self._prices = [scale * guess for guess in FIRST_GUESS]
            return
        surprise = min(max(seconds / expected, 1 / MOST_SURPRISE), MOST_SURPRISE)
        self._prices = [
            price * surprise ** (LEARNING_RATE * price * amount / expected)
            for price, amount in zip(self._prices, work, strict=True)
        ]
