"""Keep the promise of `strict`: every keyword of a schema is enforced, or it is refused by name.

llguidance refuses most of what it cannot enforce. This covers what it would pass over or enforce loosely.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from candelabra.api.grammar.lark import LARGEST
from candelabra.api.grammar.one_of import Overlaps
from candelabra.api.grammar.references import follow
from candelabra.api.grammar.schemas import IN_PLACE, as_list, subschemas
from candelabra.api.grammar.translation import Translation, demand
from candelabra.api.http.transport import Json
from candelabra.errors import RequestError

EXACT = 2**53  # llguidance computes in float64, which skips integers from here on

# llguidance's formats allow 29 February in any year, second 60 in any minute, and a host name of any length.
LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
REAL_DAY = {"pattern": rf"^(\d{{4}}-(0[^2]|1|02-([01]|2[0-8]))|{LEAP_YEAR}-02-29)"}
FORMAT_RULES: dict[str, list[Json]] = {
    "date": [REAL_DAY],
    "time": [{"pattern": r"^\d\d:\d\d:[0-5]"}],
    "date-time": [REAL_DAY, {"pattern": r"^.{11}\d\d:\d\d:[0-5]"}],
    "hostname": [{"maxLength": 253}],
}


def strict_schema(schema: Json, what: str, param: str) -> Json:
    """A copy from which llguidance makes a grammar that allows only what `schema` does."""
    translation = Translation(schema)
    if fault := next(chain(faults(schema), translation.faults), None):
        keyword, reason = fault
        raise RequestError(f"{what} cannot be enforced: `{keyword}` {reason}", param)
    for node in list(subschemas(translation.schema)):
        demand(node, *FORMAT_RULES.get(str(node.get("format")), ()))
    return translation.schema


def faults(root: Json) -> Iterator[tuple[str, str]]:
    """The keywords that would not be enforced, each with the reason."""
    nodes = list(subschemas(root))
    drafts = " ".join(str(node["$schema"]) for node in nodes if "$schema" in node)
    # An inner `$id` changes where the references below it start from, and `follow` knows only the root.
    ids = [node.get("$id", node.get("id")) for node in nodes if node is not root]
    rebased = any(isinstance(name, str) and not name.startswith("#") for name in ids)
    overlaps = Overlaps(root)
    for node in nodes:
        if isinstance(reference := node.get("$ref"), str):
            is_path = reference == "#" or "#/" in reference
            if is_path and (rebased or follow(reference, root) is None):
                yield "$ref", f"{reference[:100]!r} must be a path from the root, with no inner `$id`"
        if "const" in node and "draft-04" in drafts:
            yield "const", "is not part of the draft that `$schema` names"
        yield from tuple_faults(node, drafts)
        yield from number_faults(node)
        # A grammar cannot keep the keys that the model makes up from repeating.
        least, required = node.get("minProperties"), set(map(str, as_list(node.get("required"))))
        if isinstance(least, int) and least > len(required) + 1:
            yield "minProperties", "may ask for only one property beyond those in `required`"
    for node in nodes:
        if "oneOf" in node and overlaps.possible_in(node):
            yield "oneOf", "has options that one value might match together: make them differ, or use `anyOf`"


def tuple_faults(node: Json, drafts: str) -> Iterator[tuple[str, str]]:
    """Older drafts spell a tuple with `items` and `additionalItems`. llguidance reads only one spelling."""
    listed_items = isinstance(node.get("items"), list)
    if "prefixItems" in node and (
        listed_items or "additionalItems" in node or "draft-0" in drafts or "2019" in drafts
    ):
        yield "prefixItems", "cannot be mixed with an older draft's `$schema`, `items` or `additionalItems`"
    if (
        listed_items
        and "additionalItems" in node
        and not node.keys().isdisjoint((*IN_PLACE, "$ref", "enum", "const"))
    ):
        yield (
            "additionalItems",
            "is not supported beside `allOf`, `anyOf`, `oneOf`, `$ref`, `enum` or `const`",
        )


def number_faults(node: Json) -> Iterator[tuple[str, str]]:
    """Bounds past `LARGEST` are left out, because they are narrowed."""
    for keyword in "const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum":
        # Draft 4 makes a bound exclusive by a flag beside it.
        exclusive = keyword.startswith("exclusive") or node.get(f"exclusive{keyword.title()}") is True
        for number in numbers(node.get(keyword)):
            if EXACT <= abs(number) <= LARGEST and (exclusive or float(number) != number):
                yield keyword, f"holds {number}, which is too large to be compared exactly"


def numbers(value: Any) -> Iterator[float]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from numbers(item)
    elif isinstance(value, int | float):
        yield value
