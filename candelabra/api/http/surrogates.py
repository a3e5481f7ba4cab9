"""Replace each lone half of a surrogate pair in JSON by U+FFFD, as a browser would show it.

JavaScript writes one whenever it cuts a string inside an emoji. No decoded text may hold one: it has no
UTF-8, and the prompt's code uses such characters as its own marks.
"""

import re
from collections.abc import Iterator

STRETCH = 1 << 15  # bytes; a few milliseconds of work at worst
LONGEST_MATCH = len(r"\ud83d\ude00")

# Whatever could be mistaken for a lone half is matched too, so that the search passes over it.
CANDIDATE = re.compile(
    rb"""
      \\\\
    | \\u[dD][89abAB]..\\u[dD][c-fC-F]..
    | (?P<escaped>\\u[dD][89a-fA-F][0-9a-fA-F]{2})
    | \xed[\xa0-\xaf].\xed[\xb0-\xbf].
    | (?P<raw>\xed[\xa0-\xbf][\x80-\xbf])
    """,
    re.VERBOSE,
)
REPLACEMENTS = {"escaped": rb"\ufffd", "raw": "\ufffd".encode()}  # each is as long as what it replaces


def mend_surrogates(data: bytearray) -> Iterator[None]:
    """Mend in place. It yields after each stretch, so that its caller can let others run."""
    start = 0
    while start < len(data):
        stop = end = start + STRETCH
        for found in CANDIDATE.finditer(data, start, stop + LONGEST_MATCH):
            if found.start() >= stop:
                break
            if found.lastgroup:
                data[found.start() : found.end()] = REPLACEMENTS[found.lastgroup]
            end = found.end()
        start = max(stop, end)
        yield
