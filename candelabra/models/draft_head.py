"""The LM head that drafts are drawn from: a cheap copy, of which most drafts read only a part.

Reading the head is most of a draft's cost. BPE numbers its tokens in the order of their merges, so a text
seldom goes beyond some id, and which id that is depends on its language. So the head is cut into tiers by
id, and a draft reads no more of them than its sequence has lately needed. The special tokens come last in a
vocabulary, and are always read. A token that was left out costs a draft, and never changes a reply.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from candelabra.arithmetic import round_up
from candelabra.models.weights.isq.recipe import GGML_TYPES, Recipe
from candelabra.models.weights.loader import Loader
from candelabra.models.weights.sharding import vocabulary
from candelabra.ops.interface import Ops
from candelabra.ops.operands import Matrix
from candelabra.ops.weight import Weight

# Where all tiers but the last end. Qwen3.5's first holds English and code, and its second Chinese.
TIER_ENDS = 98_304, 147_456
SPECIAL_ROWS = 512  # at the end of the vocabulary
# A draft may leave out tiers that hold up to this many of the sequence's latest tokens. Each tier saves a few
# percent of a round's time, so misses must cost less than that.
RECENT_TOKENS, ALLOWED_MISSES = 128, 2

CHEAP = Recipe({"head": GGML_TYPES["q4_0"]})
MAX_ROWS = 32  # sequences that are drafted for at a time
LEFT_OUT = -1000.0  # the logit of a token that is not read: far below any real one, whatever its bias
FILL_WIDTH = 1024  # so many logits are set to that at a time


class HeadPart(NamedTuple):
    """Some rows of the head that this rank holds."""

    tier: int  # the lowest that reads them
    first_token: int
    matrix: Matrix


class DraftHead:
    """One rank's share of each tier. Tier t stands for itself and all those below it."""

    def __init__(self, ops: Ops, vocab: int, ranks: int, ends: list[int], parts: list[HeadPart]) -> None:
        """Tier t has the tokens below ends[t]. Those after the last end are in every tier."""
        self._ops, self._ranks, self._ends, self._parts = ops, ranks, ends, parts
        self.last_tier = len(ends) - 1
        self._width = round_up(vocab, FILL_WIDTH)
        self._left_out = ops.upload(torch.full([1, FILL_WIDTH], LEFT_OUT, dtype=ops.dtype))
        self._zeros = ops.upload(torch.zeros(MAX_ROWS * self._width // FILL_WIDTH, dtype=torch.int32))

    @staticmethod
    def whole(load: Loader, tokens: range, matrix: Matrix) -> "DraftHead":
        """In one tier. `matrix` has this rank's `tokens`."""
        vocab = load.config.vocab
        return DraftHead(load.ops, vocab, load.ranks, [vocab], [HeadPart(0, tokens.start, matrix)])

    @staticmethod
    def int4_copy(load: Loader, read: Callable[[range], Weight]) -> "DraftHead":
        """`read` gives the LM head's rows for some tokens. The ranks share out each tier by itself."""
        vocab, cheap = load.config.vocab, replace(load, isq=CHEAP, weight_bytes=0)
        first_special = (vocab - SPECIAL_ROWS) // 16 * 16
        ends = [end for end in TIER_ENDS if end + SPECIAL_ROWS <= first_special]
        always_read = [(0, range(first_special, vocab))] if ends else []
        ends.append(first_special if ends else vocab)
        tiers = [(tier, range(*bounds)) for tier, bounds in enumerate(pairwise([0, *ends]))]
        parts = []
        for tier, tokens in tiers + always_read:
            share, _ = vocabulary(len(tokens), load.rank, load.ranks)
            own = tokens[share.start : share.stop]
            parts.append(HeadPart(tier, own.start, cheap.pack(read(own), roles="head")))
        load.weight_bytes += cheap.weight_bytes
        return DraftHead(load.ops, vocab, load.ranks, ends, parts)

    def tier_for(self, recent_tokens: Iterable[int]) -> int:
        """The lowest that has nearly all of a sequence's latest tokens."""
        ordinary = sorted(token for token in recent_tokens if token < self._ends[-1])
        needed = ordinary[-1 - ALLOWED_MISSES] if len(ordinary) > ALLOWED_MISSES else 0
        return sum(end <= needed for end in self._ends)

    def logits(self, x: Tensor, tier: int) -> Tensor:  # [R, H] -> [R, >= vocab] fp32
        """By token id. A token outside this rank's share of the tier gets LEFT_OUT."""
        ops, rows, width = self._ops, len(x), self._width
        memory = ops.buffer("logits", (rows + 1) * width, dtype=torch.float32)

        def from_column(first: int) -> Tensor:  # [R, width], contiguous: a row runs on into the next one
            return memory[first : first + rows * width].view(rows, width)

        if self._ranks > 1 or tier < self.last_tier:
            runs = from_column(0).view(-1, FILL_WIDTH)
            ops.gather(runs, self._left_out, self._zeros[: len(runs)])
        for part in self._parts:
            if part.tier <= tier:
                ops.linear(from_column(part.first_token), x, part.matrix)
        return from_column(0)
