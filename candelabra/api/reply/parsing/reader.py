"""Read text that is still arriving as if it were all there.

A parser is a generator. It yields when the answer to its question depends on text yet to come, so its result
cannot depend on how the text is cut. The reader never goes back by itself, so the time is linear.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]  # a step of a parser: it may wait for text, and then returns a T
Emit = Callable[[str], None]

SPACE = re.compile(r"\s*")


class Reader:
    """A cursor over a reply's text. Call the methods that return `Parsing` with `yield from`."""

    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._taken: list[str] = []
        self.ended = False
        self.cut = False  # a token limit or a stop string ended the text, not the model
        self.ran_out = False  # the text ended where the parser still needed more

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
        """The present place, for `since` and `put_back`."""
        return len(self._taken)

    def since(self, mark: int) -> str:
        """All the text taken after the mark."""
        return "".join(self._taken[mark:])

    def take(self, count: int) -> str:
        self._taken.append(taken := self._text[self._at : self._at + count])
        self._at += len(taken)
        return taken

    def peek(self) -> Parsing[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text):
            if self.ended:
                self.ran_out = True
                return ""
            yield
        return self._text[self._at]

    def looking_at(self, *words: str) -> Parsing[str]:
        """The first of the words that comes next, without taking it. Empty if none does."""
        for word in words:
            while len(self._text) - self._at < len(word) and word.startswith(self._text[self._at :]):
                if self.ended:
                    self.ran_out = True
                    break
                yield
            if self._text.startswith(word, self._at):
                return word
        return ""

    def accept(self, *words: str) -> Parsing[str]:
        """Take the first of the words that comes next, and return it. Empty if none does."""
        return self.take(len((yield from self.looking_at(*words))))

    def copy_run(self, run: re.Pattern[str], emit: Emit) -> Parsing[None]:
        """Pass on a run of characters. The pattern is one character class and a star."""
        while (yield from self.peek()):
            found = run.match(self._text, self._at)
            if not found or not found[0]:
                return
            emit(self.take(len(found[0])))

    def take_space(self) -> Parsing[str]:
        return self.take_run(SPACE)

    def take_run(self, run: re.Pattern[str]) -> Parsing[str]:
        parts: list[str] = []
        yield from self.copy_run(run, parts.append)
        return "".join(parts)

    def copy_until(self, words: tuple[str, ...], emit: Emit) -> Parsing[str]:
        """Pass on all that precedes one of the words. Returns that word, untaken; empty at the end."""
        initials = re.escape("".join(sorted({word[0] for word in words})))
        plain = re.compile(f"[^{initials}]*" if words else "(?s:.*)")
        while True:
            yield from self.copy_run(plain, emit)
            if (word := (yield from self.looking_at(*words))) or not (yield from self.peek()):
                return word
            emit(self.take(1))
