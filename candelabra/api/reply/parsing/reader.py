"""Read text that is still arriving as if it were all there.

A parser is a generator. It yields when the answer to its question depends on text yet to come, so its result
cannot depend on how the text is cut. The reader never goes back by itself, so the time is linear.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Wait = Generator[None, None, T]
Emit = Callable[[str], None]

SPACE = re.compile(r"\s*")


class Reader:
    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._taken: list[str] = []
        self.ended = False
        self.cut = False  # it was a limit that ended the text, not the model
        self.starved = False  # an answer would have needed text beyond the end

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def put_back(self, mark: int, count: int) -> None:
        """Unread the last characters of those taken since the mark."""
        taken = self.since(mark)
        kept = len(taken) - count
        self._taken[mark:] = [taken[:kept]]
        if count <= self._at:
            self._at -= count
        else:
            self._text, self._at = taken[kept:] + self._text[self._at :], 0

    def hand_back(self) -> str:
        """Give up the text that has not been read, as if it had never been added."""
        rest, self._text, self._at = self._text[self._at :], "", 0
        return rest

    def drop_rest(self) -> None:
        self.take(len(self._text))

    def mark(self) -> int:
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def take(self, count: int) -> str:
        self._taken.append(taken := self._text[self._at : self._at + count])
        self._at += len(taken)
        return taken

    def peek(self) -> Wait[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text):
            if self.ended:
                self.starved = True
                return ""
            yield
        return self._text[self._at]

    def sees(self, *words: str) -> Wait[str]:
        """The first of the words that comes next, or nothing."""
        for word in words:
            while len(self._text) - self._at < len(word) and word.startswith(self._text[self._at :]):
                if self.ended:
                    self.starved = True
                    break
                yield
            if self._text.startswith(word, self._at):
                return word
        return ""

    def skips(self, *words: str) -> Wait[str]:
        return self.take(len((yield from self.sees(*words))))

    def copy(self, run: re.Pattern[str], emit: Emit) -> Wait[None]:
        """Pass on a run of characters. The pattern is one character class and a star."""
        while (yield from self.peek()):
            found = run.match(self._text, self._at)
            if not found or not found[0]:
                return
            emit(self.take(len(found[0])))

    def span(self, run: re.Pattern[str] = SPACE) -> Wait[str]:
        parts: list[str] = []
        yield from self.copy(run, parts.append)
        return "".join(parts)

    def until(self, words: tuple[str, ...], emit: Emit) -> Wait[str]:
        """Pass on all that precedes one of the words. Gives that word, unread, or nothing at the end."""
        initials = re.escape("".join(sorted({word[0] for word in words})))
        plain = re.compile(f"[^{initials}]*" if words else "(?s:.*)")
        while True:
            yield from self.copy(plain, emit)
            if (word := (yield from self.sees(*words))) or not (yield from self.peek()):
                return word
            emit(self.take(1))
