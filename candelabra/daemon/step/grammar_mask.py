"""Which tokens a constrained reply may go on with."""

from collections.abc import Sequence
from copy import copy

import numpy as np
from numpy.typing import NDArray

from candelabra.arithmetic import ceil_div
from candelabra.comm.messages import Admit, grammar_key
from candelabra.daemon.step.bad_words import BadWords
from candelabra.daemon.step.grammar_compiler import GrammarCompiler
from candelabra.errors import RequestError

Mask = NDArray[np.int32]  # [ceil(vocab / 32)]: bit t % 32 of word t // 32 allows token t


class GrammarMatcher:
    """Follows one reply through its `Constraint`: reasoning, then the grammar, and the rest throughout."""

    def __init__(self, compiler: GrammarCompiler, admit: Admit) -> None:
        constraint = admit.sampling.constraint
        assert constraint
        self._constraint, self._compiler, self._vocab = constraint, compiler, compiler.vocab
        key = grammar_key(admit.owner, admit.sampling)
        self._matcher = key and compiler.matcher(key)
        self._reasoning = constraint.reasoning_end is not None
        self._length = 0
        self._bad_words = BadWords(constraint.bad_words)
        self._recent = self._bad_words.context(admit.prompt)
        for token in admit.reply:
            self.append(token)

    @property
    def is_spent(self) -> bool:
        """Whether the rest of the reply is free."""
        constraint = self._constraint
        has_budget = self._reasoning and constraint.reasoning_budget is not None
        is_short = self._length < constraint.min_tokens
        return not (self._matcher or constraint.bad_words or has_budget or is_short)

    def append(self, token: int) -> None:
        self._length += 1
        self._recent = self._bad_words.context([*self._recent, token])
        if self._reasoning:
            self._reasoning = token != self._constraint.reasoning_end
        elif self._matcher and token not in self._constraint.stop_tokens:
            self._matcher.consume_token(token)

    def masks(self, drafts: Sequence[int]) -> list[Mask | None]:
        """For the next token, and for the one after each draft. None allows all.

        A draft that its mask forbids cannot be sampled, so nothing that follows it matters.
        """
        masks = [self._mask()]
        ahead = self._fork() if drafts else self
        for token in drafts:
            if not _allows(masks[-1], token):
                break
            ahead.append(token)
            masks.append(ahead._mask())
        return masks + [None] * (1 + len(drafts) - len(masks))

    def _fork(self) -> "GrammarMatcher":
        fork = copy(self)
        fork._matcher = self._matcher and self._matcher.deep_copy()
        return fork

    def _mask(self) -> Mask | None:
        mask = self._grammar_mask()
        if barred := self._bad_words.endings(self._recent):
            mask = self._without(mask, barred)
            if not mask.any():
                raise RequestError(
                    "the reply must go on with a token that the checkpoint's `bad_words_ids` forbid"
                )
        if self._length < self._constraint.min_tokens:
            longer = self._without(mask, self._constraint.stop_tokens)
            return longer if longer.any() else mask  # a grammar that has ended leaves only the stop tokens
        return mask

    def _without(self, mask: Mask | None, tokens: tuple[int, ...]) -> Mask:
        words = self._vocab // 32 + 1
        bits = ~np.zeros(words, np.uint32) if mask is None else np.resize(mask.view(np.uint32), words)
        return self._set(bits, tokens, allowed=False)

    def _grammar_mask(self) -> Mask | None:
        end, budget = self._constraint.reasoning_end, self._constraint.reasoning_budget
        matcher = self._matcher
        words = self._vocab // 32 + 1
        if self._reasoning and end is not None and budget is not None and self._length >= budget:
            return self._set(np.zeros(words, np.uint32), (end,), allowed=True)
        if matcher is None:
            return None
        if self._reasoning:
            return self._set(~np.zeros(words, np.uint32), self._constraint.stop_tokens, allowed=False)
        bits = np.resize(np.frombuffer(matcher.compute_bitmask(), np.uint32), words)
        if matcher.is_error():
            cause = matcher.get_error().splitlines()[0]
            raise RequestError(
                f"the grammar cannot be followed past token {self._length} of the reply ({cause}). "
                "Nested repeats that match a text in many ways are the usual reason"
            )
        forced = matcher.compute_ff_tokens()[:1] if np.count_nonzero(bits) == 1 else []
        if forced and not matcher.validate_tokens(forced):
            # The text ahead spells an added token, such as <think>, which a grammar matches only by its id.
            # Writing its first byte alone makes the rest ordinary text.
            first_byte = self._compiler.byte_tokens(matcher.compute_ff_bytes()[:1])
            bits[:] = 0
            self._set(bits, first_byte, allowed=True)
        self._set(bits, (self._compiler.end,), allowed=False)
        mask = self._set(bits, self._constraint.stop_tokens, allowed=matcher.is_accepting())
        if not mask.any():
            raise RequestError("the grammar allows none of the model's tokens here")
        return mask

    def _set(self, bits: NDArray[np.uint32], tokens: tuple[int, ...], allowed: bool) -> Mask:
        """Allow or forbid these tokens, in place. Returns the bits, cut to the vocabulary."""
        for token in tokens:
            bit = np.uint32(1 << token % 32)
            if allowed:
                bits[token // 32] |= bit
            else:
                bits[token // 32] &= ~bit
        bits[self._vocab // 32] &= (1 << self._vocab % 32) - 1
        return bits[: ceil_div(self._vocab, 32)].view(np.int32)


def _allows(mask: Mask | None, token: int) -> bool:
    word, bit = divmod(token, 32)
    return mask is None or bool((mask[word] >> bit) & 1)
