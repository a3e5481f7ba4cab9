"""Drafts from the context: what followed the last time that the text ended this way."""

from collections.abc import Iterable
from itertools import accumulate

SEARCHES = 2, 4, 8  # lengths of the ending to look for, in tokens
LONG = 32  # matches this long count as equally good


class Odds:
    """How often a match of each length has predicted the next token, over all requests.

    Every prediction is scored, drafted or not. Each rank sees the same tokens, so all get the same odds.
    """

    def __init__(self) -> None:
        self._by_class = [1 - 0.9 * 0.6**size for size in range(LONG.bit_length() + 1)]

    def of(self, length: int) -> float:
        return self._by_class[min(length, LONG).bit_length()]

    def score(self, length: int, right: bool) -> None:
        self._by_class[min(length, LONG).bit_length()] += (right - self.of(length)) / 32


class Lookup:
    def __init__(self, tokens: Iterable[int], odds: Odds, most: int) -> None:
        self._text = "".join(map(chr, tokens))  # a character a token, for the speed of `rfind`
        self._odds, self.most = odds, most
        self._at = self._length = 0  # the text ends with the `_length` tokens before `_at`

    def take(self, token: int) -> None:
        self._text += chr(token)
        if self._length:
            right = self._text[self._at] == self._text[-1]
            self._odds.score(self._length, right)
            self._at, self._length = self._at + 1, self._length + 1 if right else 0

    def search(self) -> None:
        """Look for a longer match than the one that is being followed."""
        text = self._text
        for size in SEARCHES:
            if size <= self._length:
                continue
            found = text.rfind(text[-size:], 0, -1)
            if found < 0:
                return
            self._at, self._length = found + size, size
            while (
                self._length < min(LONG, self._at)
                and text[self._at - self._length - 1] == text[~self._length]
            ):
                self._length += 1

    def expected(self, count: int) -> float:
        """How many of `count` drafts would be accepted."""
        chances: list[float] = [self._odds.of(self._length + i) for i in range(count)]
        return sum(accumulate(chances, lambda a, b: a * b))

    def drafts(self, most: int, price: float) -> list[int]:
        """As many as have a chance above `price` of being reached and accepted."""
        drafts: list[int] = []
        chance, period = 1.0, len(self._text) - self._at
        while self._length and len(drafts) < min(most, self.most):
            chance *= self._odds.of(self._length + len(drafts))
            if chance <= price:
                break
            drafts.append(ord(self._text[self._at + len(drafts) % period]))
        return drafts
