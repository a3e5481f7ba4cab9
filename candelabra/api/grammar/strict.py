"""Keep the promise of `strict`: every keyword of a schema is enforced, or it is refused by name.

llguidance refuses most of what it cannot enforce. This covers what it would pass over or enforce loosely.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from candelabra.api.grammar.lark import LARGEST, NAMING_KEYWORDS
from candelabra.api.grammar.one_of import Overlaps
from candelabra.api.grammar.references import follow
from candelabra.api.grammar.schemas import as_list
from candelabra.api.http.transport import Json
from candelabra.errors import RequestError

# llguidance ignores each of these under a `$schema` whose draft lacks it.
UNSUPPORTED = {
    *("not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
    *("contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("divisibleBy", "disallow", "extends"),
}
IN_PLACE = ("allOf", "anyOf", "oneOf")
HOLD_SCHEMAS = (*IN_PLACE, "items", "prefixItems", "additionalItems", "additionalProperties")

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
    schema = deepcopy(schema)
    nodes = list(subschemas(schema))
    if fault := next(faults(schema, nodes), None):
        keyword, reason = fault
        raise RequestError(f"{what} cannot be enforced: `{keyword}` {reason}", param)
    for node in nodes:
        if rules := FORMAT_RULES.get(str(node.get("format"))):
            node["allOf"] = [*as_list(node.get("allOf")), *rules]
    return schema


def subschemas(root: Json) -> Iterator[Json]:
    """Each once. Data, such as a `default`, and the names of properties are not mistaken for schemas."""
    waiting: list[Any] = [root]
    seen = set()
    while waiting:
        node = waiting.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        waiting += [inner for key in HOLD_SCHEMAS for inner in as_list(node.get(key))]
        waiting += [
            inner
            for key in NAMING_KEYWORDS
            if isinstance(node.get(key), dict)
            for inner in node[key].values()
        ]
        if isinstance(reference := node.get("$ref"), str):
            waiting.append(follow(reference, root))


def faults(root: Json, nodes: list[Json]) -> Iterator[tuple[str, str]]:
    """The keywords that would not be enforced, each with the reason."""
    drafts = " ".join(str(node["$schema"]) for node in nodes if "$schema" in node)
    # An inner `$id` changes where the references below it start from, and `follow` knows only the root.
    ids = [node.get("$id", node.get("id")) for node in nodes if node is not root]
    rebased = any(isinstance(name, str) and not name.startswith("#") for name in ids)
    overlaps = Overlaps(root)
    for node in nodes:
        yield from ((keyword, "is not supported") for keyword in node if keyword in UNSUPPORTED)
        if isinstance(reference := node.get("$ref"), str):
            is_path = reference == "#" or "#/" in reference
            if is_path and (rebased or follow(reference, root) is None):
                yield "$ref", f"{reference[:100]!r} must be a path from the root, with no inner `$id`"
        if "const" in node and "draft-04" in drafts:
            yield "const", "is not part of the draft that `$schema` names"
        if node.get("format") == "unknown":  # which llguidance takes for any string
            yield "format", "'unknown' is not supported"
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
