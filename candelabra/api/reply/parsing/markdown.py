"""Follow a text's Markdown just far enough to tell code from prose."""

import re

RUNS = re.compile(r"`+|\n|[^`\n]+")
FENCE = 3  # the fewest backticks that open a block


class MarkdownPlace:
    """Where the text so far ends. It does not depend on how the text was cut."""

    def __init__(self) -> None:
        self.at_start = True  # there has been nothing but space
        self._blank_line = True  # the same for this line, up to the backticks that end it
        self._backticks = 0  # at the end of the text, where more may follow
        self._opened_by = 0  # how many backticks opened the code that the text is in
        self._in_block = False  # and not in a span, which ends with its line

    @property
    def at_line_start(self) -> bool:
        return self._blank_line and not self._backticks

    @property
    def in_code(self) -> bool:
        return self._backticks < self._opened_by if self._opened_by else self._backticks > 0

    def advance(self, text: str) -> None:
        for run in RUNS.findall(text):
            self.at_start = self.at_start and run.isspace()
            if run.startswith("`"):
                self._backticks += len(run)
                continue
            if self._backticks:
                self._open_or_close()
            if run == "\n" and not self._in_block:
                self._opened_by = 0
            self._blank_line = run == "\n" or (self._blank_line and run.isspace())

    def _open_or_close(self) -> None:
        if not self._opened_by:
            self._opened_by, self._in_block = self._backticks, self._blank_line and self._backticks >= FENCE
        elif self._backticks >= self._opened_by:
            self._opened_by, self._in_block = 0, False
        self._backticks, self._blank_line = 0, False
