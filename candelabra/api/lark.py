"""Write grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import llguidance

from candelabra.api.transport import Json
from candelabra.errors import RequestError

ANYTHING = "/(?s:.*)/"
# Room for indentation, but not for a model to write blanks until its tokens run out.
JSON_SPACE = r"[ \n\t]{1,40}"
# llguidance follows references by recursion. At about twice this depth it ends the process.
MAX_DEPTH = 1000


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def greatest_depth(schema: Json) -> int:
    """How deep references could lead: each is followed once at most, from its deepest place."""
    depths: dict[str, int] = {}
    level: list[Any] = [schema]
    depth = 0
    while level:
        depth += 1
        objects = [node for node in level if isinstance(node, dict)]
        depths |= {node["$ref"]: depth for node in objects if isinstance(node.get("$ref"), str)}
        level = [item for node in level if isinstance(node, list) for item in node]
        level += [value for node in objects for value in node.values()]
    return sum(depths.values())


class Lark:
    def __init__(self, added_token: Callable[[str], int | None]) -> None:
        self.added_token = added_token
        self._lines: list[str] = []

    def tag(self, text: str) -> str:
        """llguidance never matches an added token by its spelling, only by its id."""
        token = self.added_token(text)
        return literal(text) if token is None else f"<[{token}]>"

    def rule(self, body: str, options: str = "") -> str:
        return self._define(f"r{len(self._lines)}", options, body)

    def terminal(self, body: str) -> str:
        return self._define(f"T{len(self._lines)}", "", body)

    def up_to(self, text: str) -> str:
        """Any text, as far as the first `text` and including it."""
        return self.rule(f"{ANYTHING} {literal(text)}", "[lazy]")

    def json(self, schema: Json) -> str:
        if (depth := greatest_depth(schema)) > MAX_DEPTH:
            raise RequestError(
                f"a schema cannot be enforced: the depths of its distinct `$ref`s add up to {depth}, "
                f"and the limit is {MAX_DEPTH}"
            )
        options = {"whitespace_pattern": JSON_SPACE, "coerce_one_of": True}
        return self.rule("%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False))

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _define(self, name: str, options: str, body: str) -> str:
        self._lines.append(f"{name}{options}: {body}")
        return name
