"""Split a reply into reasoning and content as it arrives."""

from candelabra.api.stops import StopScanner

OPEN, CLOSE = "<think>", "</think>"


class ReasoningParser:
    """Only a tag at the very start opens reasoning. The newlines around the tags belong to neither part."""

    def __init__(self, thinking: bool) -> None:
        self._state = self._reasoning if thinking else self._opening
        self._closer = StopScanner([CLOSE])
        self._held = ""  # what may become the opening tag
        self._newlines = 0  # held back, as they may precede a tag
        self._reasoned = False

    def feed(self, text: str, last: bool = False) -> tuple[str, str]:
        """The reasoning and the content that are now certain."""
        return self._state(text, last)

    def _opening(self, text: str, last: bool) -> tuple[str, str]:
        text = self._held + text
        self._held = text.lstrip("\n")
        self._newlines += len(text) - len(self._held)
        if self._held.startswith(OPEN):
            self._state, self._newlines = self._reasoning, 0
            return self.feed(self._held.removeprefix(OPEN), last)
        if OPEN.startswith(self._held) and not last:
            return "", ""
        self._state = self._content
        return "", "\n" * self._newlines + self._held

    def _reasoning(self, text: str, last: bool) -> tuple[str, str]:
        reasoning = self._trim(self._closer.feed(text) + (self._closer.held if last else ""))
        if not self._closer.found:
            return reasoning, ""
        self._state = self._gap
        return reasoning, self.feed(self._closer.rest, last)[1]

    def _gap(self, text: str, last: bool) -> tuple[str, str]:
        if text := text.lstrip("\n"):
            self._state = self._content
        return "", text

    def _content(self, text: str, last: bool) -> tuple[str, str]:
        return "", text

    def _trim(self, text: str) -> str:
        if not self._reasoned:
            text = text.lstrip("\n")
        body = text.rstrip("\n")
        if not body:
            self._newlines += len(text)
            return ""
        before, self._newlines, self._reasoned = self._newlines, len(text) - len(body), True
        return "\n" * before + body
