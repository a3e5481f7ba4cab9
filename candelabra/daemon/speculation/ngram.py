"""Lookup drafts, from the context: what followed the last time that the text ended this way."""

from collections.abc import Iterable

from candelabra.daemon.speculation.acceptance import LONG_MATCH, NgramAcceptance
from candelabra.daemon.speculation.ngram_index import NGRAM_SIZES, NgramIndex


class NgramDrafter:
    """Follows an earlier place in one sequence that matches its end, and drafts what came next there."""

    def __init__(self, tokens: Iterable[int], acceptance: NgramAcceptance, max_drafts: int) -> None:
        self._index = NgramIndex(tokens if max_drafts else ())
        self._text = self._index.tokens
        self._acceptance, self._max_drafts = acceptance, max_drafts
        # The text's last `_match_length` tokens also stand earlier in it, just before `_match_end`.
        self._match_end = self._match_length = 0

    def append(self, token: int) -> None:
        if not self._max_drafts:
            return
        self._index.append(token)
        if self._match_length:
            is_right = self._text[self._match_end] == self._text[-1]
            self._acceptance.observe(self._match_length, is_right)
            self._match_end += 1
            self._match_length = self._match_length + 1 if is_right else 0

    def search(self) -> None:
        """Look for a longer match than the one that is being followed."""
        text = self._text
        for size, end in zip(NGRAM_SIZES, self._index.earlier_ends(), strict=False):
            if size <= self._match_length:
                continue
            length = 0
            while length < min(LONG_MATCH, end) and text[end - length - 1] == text[-length - 1]:
                length += 1
            if length >= size:
                self._match_end, self._match_length = end, length

    def drafts(self, most: int, threshold: float) -> list[int]:
        """As many as have a chance above `threshold` of being reached and accepted."""
        drafts: list[int] = []
        chance = 1.0
        # If the drafts reach the end of the text, it is repeating itself, so they start again at the match.
        period = len(self._text) - self._match_end
        while self._match_length and len(drafts) < min(most, self._max_drafts):
            chance *= self._acceptance.rate(self._match_length + len(drafts))
            if chance <= threshold:
                break
            drafts.append(self._text[self._match_end + len(drafts) % period])
        return drafts

    def gain(self, count: int, threshold: float) -> float:
        """The tokens that `count` drafts are expected to give, less what plain steps make in their time."""
        chance, expected = 1.0, 0.0
        for index in range(count):
            chance *= self._acceptance.rate(self._match_length + index)
            expected += chance
        return expected - threshold * count
