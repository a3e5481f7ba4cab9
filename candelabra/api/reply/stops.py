"""Find a stop string in text that arrives in pieces."""

from collections.abc import Iterable

from candelabra.api.http import limits


def stop_strings(given: str | Iterable[str | None] | None, param: str) -> tuple[str, ...]:
    strings = (given,) if isinstance(given, str) else tuple(filter(None, given or ()))
    limits.STOPS.check(len(strings), param)
    limits.STOP_LENGTH.check(max(map(len, strings), default=0), param)
    return strings


class StringMatcher:
    """Knuth-Morris-Pratt for one string. Its table grows only as far as the text has matched."""

    def __init__(self, string: str) -> None:
        self.string = string
        self.matched = 0
        self._borders = [0, 0]  # where a match of each length falls back to

    def feed(self, character: str) -> bool:
        self.matched = self._advance(self.matched, character)
        if self.matched == len(self._borders):
            self._borders.append(self._advance(self._borders[-1], character))
        return self.matched == len(self.string)

    def pass_over(self) -> None:
        """Go on after a whole match, as if it had not been one."""
        self.matched = self._borders[self.matched]

    def _advance(self, matched: int, character: str) -> int:
        while matched and self.string[matched] != character:
            matched = self._borders[matched]
        return matched + 1 if self.string[matched] == character else matched


class StopScanner:
    """Passes on the text before the first stop string, holding back whatever may yet become one.

    The string that ends first wins, and the longest of those, so the cutting of the text cannot matter.
    """

    def __init__(self, strings: Iterable[str]) -> None:
        self._matchers = [
            StringMatcher(string) for string in sorted(strings, key=len, reverse=True) if string
        ]
        self.held = ""
        self.found: str | None = None  # once set, feed no more

    def feed(self, piece: str, last: bool = False, may_stop: bool = True) -> str:
        """Without `may_stop`, a string that ends in this piece is only text."""
        if not self._matchers:
            return piece
        text = self.held + piece
        for end, character in enumerate(piece, len(self.held) + 1):
            for matcher in self._matchers:
                if not matcher.feed(character):
                    continue
                if may_stop:
                    self.held, self.found = "", matcher.string
                    return text[: end - len(matcher.string)]
                matcher.pass_over()
        safe = len(text) - (0 if last else max(matcher.matched for matcher in self._matchers))
        self.held = text[safe:]
        return text[:safe]
