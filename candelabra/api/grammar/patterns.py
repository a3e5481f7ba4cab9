r"""Restate a regular expression without the lookarounds and `\b` that llguidance lacks."""

import re
from itertools import accumulate
from typing import NamedTuple

from candelabra.api.grammar.lark import schema_error

# An escape, a character class, the start of a lookaround, or any other character.
TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)
LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
BOUNDARIES = (r"\b", r"\B")
# JavaScript reads these as the bracket itself, and llguidance as the edge of a word.
BRACKETS = {r"\<": "<", r"\>": ">"}
# ASCII only, as engines disagree on whether other letters belong to a word.
NOT_A_LETTER = r"[\t\n -/:-@\[-^`{-~]"


class Restated(NamedTuple):
    patterns: list[str]  # a text must match them all
    complete: bool  # false if a part of the expression had to be left out


def restate(pattern: str) -> Restated:
    tokens = [BRACKETS.get(token, token) for token in TOKEN.findall(pattern)]
    patterns: list[list[str]] = []
    if not has_alternatives(tokens):
        patterns, tokens = split_lookaheads(tokens)
        tokens = with_edges_spelled_out(tokens)
    parts = [*patterns, tokens]
    plain = list(map(without_lookarounds, parts))
    return Restated(list(map("".join, plain)), complete=plain == parts)


def depth_change(token: str) -> int:
    return token.startswith("(") - (token == ")")


def has_alternatives(tokens: list[str]) -> bool:
    """Whether a `|` stands outside all groups. What begins the expression then begins only one of them."""
    return ("|", 0) in zip(tokens, accumulate(map(depth_change, tokens)), strict=True)


def group_end(tokens: list[str], start: int) -> int:
    """The place after the group that opens at `start`."""
    depth = 0
    for place in range(start, len(tokens)):
        depth += depth_change(tokens[place])
        if depth == 0:
            return place + 1
    return len(tokens)


def split_lookaheads(tokens: list[str]) -> tuple[list[list[str]], list[str]]:
    """A text matches `^(?=A)B` if it matches both `^(A)` and `^B`."""
    found, place = [], 1
    while tokens[:1] == ["^"] and tokens[place : place + 1] == ["(?="]:
        end = group_end(tokens, place)
        found.append(["^", "(", *tokens[place + 1 : end]])
        place = end
    return found, tokens[:1] + tokens[place:]


def with_edges_spelled_out(tokens: list[str]) -> list[str]:
    r"""Before or after a word, `\b` means the end of the text or a character that is no letter."""
    starts, ends = tokens[:1] == [r"\b"], tokens[1:][-1:] == [r"\b"]
    word = tokens[starts : len(tokens) - ends]
    if not (starts or ends) or not is_word("".join(word)):
        return tokens
    return [f"(^|{NOT_A_LETTER})"] * starts + word + [f"({NOT_A_LETTER}|$)"] * ends


def is_word(pattern: str) -> bool:
    """Whether all that the pattern matches begins and ends with a letter: so if no text shows otherwise."""
    otherwise = {"type": "string", "allOf": [{"pattern": f"^({pattern})$"}, {"pattern": r"^$|^\W|\W$"}]}
    return "Unsatisfiable" in schema_error(otherwise)


def without_lookarounds(tokens: list[str]) -> list[str]:
    """The expression that is left matches more texts than before, and none fewer."""
    kept, place = [], 0
    while place < len(tokens):
        token = tokens[place]
        place = group_end(tokens, place) if token in LOOKAROUNDS else place + 1
        if token not in (*LOOKAROUNDS, *BOUNDARIES):
            kept.append(token)
    return kept
