"""Write grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import llguidance

from candelabra.api.grammar.escapes import escape_options
from candelabra.api.grammar.references import greatest_depth, objects
from candelabra.api.http import limits
from candelabra.api.http.transport import Json
from candelabra.errors import RequestError

ANYTHING = "/(?s:.*)/"
# Room for indentation, but not for a model to write blanks until its tokens run out.
JSON_SPACE = r"[ \n\t]{1,40}"
# llguidance squeezes a schema's numbers into int64, and at the least of those it ends the process.
LARGEST = 9 * 10**18
LOWER_BOUNDS, UPPER_BOUNDS = (
    ("minimum", "exclusiveMinimum"),
    ("max", "exclusiveMaximum"),
)  # prefixes of keywords
DATA_KEYWORDS = ("const", "enum")
NAMING_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")  # each maps names to schemas


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    limits.GRAMMAR.check(len(pattern))
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def without_notes(node: Any) -> Any:
    """Descriptions are most of a schema's size, and nothing to its grammar."""
    if isinstance(node, list):
        return list(map(without_notes, node))
    if not isinstance(node, dict):
        return node
    return {
        key: value if key in DATA_KEYWORDS else without_notes(value)
        for key, value in node.items()
        if not is_note(key, value)
    }


def is_note(key: str, value: Any) -> bool:
    """The value tells a keyword from a property of the same name."""
    if key == "discriminator":  # Pydantic's hint, beside which llguidance refuses a recursive union
        return isinstance(value, dict) and isinstance(value.get("propertyName"), str)
    return key in ("description", "title") and isinstance(value, str)


def within_range(node: Any, key: str = "") -> Any:
    """Narrows bounds that lie past `LARGEST`, as those of int64 do, and refuses such a number elsewhere.

    `key` is the keyword that the node stands under.
    """
    if isinstance(node, list):
        return [within_range(item, key) for item in node]
    if isinstance(node, dict):
        if key in DATA_KEYWORDS:  # its keys are only data
            return {name: within_range(value, key) for name, value in node.items()}
        if key in NAMING_KEYWORDS:  # its keys are only names, even one such as "enum"
            return {name: within_range(value) for name, value in node.items()}
        return {keyword: within_range(value, keyword) for keyword, value in node.items()}
    if not isinstance(node, int | float) or abs(node) <= LARGEST:
        return node
    if key in ("default", "examples") or key.startswith(UPPER_BOUNDS if node > 0 else LOWER_BOUNDS):
        return LARGEST if node > 0 else -LARGEST
    raise RequestError(f"a schema cannot be enforced: a number in its `{key[:40]}` is past ±{LARGEST:.0e}")


class Lark:
    """A grammar that is being written. Each method that defines a rule returns the rule's name."""

    def __init__(self, added_token: Callable[[str], int | None], strict: bool) -> None:
        self._added_token, self._strict = added_token, strict
        self._lines: list[str] = []
        self._size = 0

    def tag(self, text: str) -> str:
        """llguidance never matches an added token by its spelling, only by its id."""
        token = self._added_token(text)
        return literal(text) if token is None else f"<[{token}]>"

    def rule(self, body: str, options: str = "") -> str:
        return self._define(f"r{len(self._lines)}", options, body)

    def terminal(self, body: str) -> str:
        return self._define(f"T{len(self._lines)}", "", body)

    def up_to(self, text: str) -> str:
        """Any text, as far as the first `text` and including it."""
        return self.rule(f"{ANYTHING} {literal(text)}", "[lazy]")

    def json(self, schema: Json) -> str:
        # `oneOf` is read as `anyOf`. In a strict schema, the two have been shown to mean the same.
        options = {"whitespace_pattern": JSON_SPACE, "coerce_one_of": True}
        schema = within_range(without_notes(schema))
        if self._strict:
            options |= escape_options(schema)
        rule = self.rule("%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False))
        for _, node in objects(schema):
            if isinstance(properties := node.get("properties"), dict):
                limits.PROPERTIES.check(len(properties))
        limits.REFERENCES.check(greatest_depth(schema))
        return rule

    def finish(self, start: str) -> str:
        limits.GRAMMAR.check(self._size + len(start))
        return "\n".join([f"start: {start}", *self._lines])

    def _define(self, name: str, options: str, body: str) -> str:
        self._size += len(name) + len(body)
        limits.GRAMMAR.check(self._size)
        self._lines.append(f"{name}{options}: {body}")
        return name
