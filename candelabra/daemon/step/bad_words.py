"""Runs of tokens that a reply may begin, but never complete."""

from collections import defaultdict
from collections.abc import Iterable, Sequence


class BadWords:
    def __init__(self, words: Iterable[tuple[int, ...]]) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = defaultdict(list)  # by the tokens before them
        for word in words:
            self._endings[word[:-1]].append(word[-1])
        self._longest = max(map(len, self._endings), default=0)

    def context(self, tokens: Sequence[int]) -> tuple[int, ...]:
        """As many of the last tokens as `endings` can need."""
        return tuple(tokens[max(len(tokens) - self._longest, 0) :])

    def endings(self, context: tuple[int, ...]) -> tuple[int, ...]:
        """The tokens that would complete a word."""
        starts = range(len(context) + 1)
        return tuple(token for start in starts for token in self._endings.get(context[start:], ()))
