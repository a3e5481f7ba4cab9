"""Show that no value can match two options of a `oneOf`. Only then is it the `anyOf` that a grammar can hold.

llguidance has such a proof too, but follows no `$ref`, and so fails on the tagged unions of Pydantic.
"""

import math
from itertools import combinations, product
from typing import Any

from candelabra.api.grammar.references import follow
from candelabra.api.grammar.schemas import KINDS, as_list, listed, property_of, type_names
from candelabra.api.http.transport import Json
from candelabra.api.workers.pausable import yield_point

MOST_STEPS = 200_000  # for one schema; a proof that takes more, or goes deeper, is given up
MOST_DEPTH = 8
SIZES = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}

Bound = tuple[float, int]  # a number, and 1 or -1 for "just above" or "just below" it


class Overlaps:
    """Decides whether a value might match two options of a `oneOf`.

    A keyword that it does not read only lets more values match, so a doubt always counts as an overlap.
    """

    def __init__(self, root: Json) -> None:
        self._root, self._steps = root, 0

    def possible_in(self, node: Json) -> bool:
        options = as_list(node["oneOf"])
        words = [option.get("const") if isinstance(option, dict) else None for option in options]
        if all(isinstance(word, str) for word in words):  # an enum with titles, which can be long
            return len(set(words)) < len(words)
        beside = without(node, "oneOf")
        return not all(self._unmatchable([beside, *pair], 0) for pair in combinations(options, 2))

    def _unmatchable(self, schemas: list[Any], depth: int) -> bool:
        """Whether no value matches all the schemas."""
        yield_point()
        if depth > MOST_DEPTH or self._steps > MOST_STEPS:
            return False
        nodes = self._demands(schemas)
        if nodes == [False] or all(self._none_of(kind, nodes, depth) for kind in common_kinds(nodes)):
            return True
        for node, key in product(nodes, ("anyOf", "oneOf")):
            if isinstance(options := node.get(key), list):  # then each of its options must fail with the rest
                # The nodes already include what their `allOf`s bring in.
                rest = [without(other, "allOf", key if other is node else "") for other in nodes]
                return all(self._unmatchable([*rest, option], depth + 1) for option in options)
        return False

    def _demands(self, schemas: list[Any]) -> list[Any]:
        """The schemas, and those that they bring in by `allOf` and `$ref`."""
        waiting, seen, found = list(schemas), set(), []
        while waiting:
            node = waiting.pop()
            self._steps += 1
            if node is False:
                return [False]
            if not isinstance(node, dict) or id(node) in seen:
                continue
            seen.add(id(node))
            self._steps += len(listed(node)) + len(as_list(node.get("required")))
            if isinstance(reference := node.get("$ref"), str):  # older drafts ignore what stands beside it
                waiting.append(follow(reference, self._root))
            else:
                found.append(node)
                waiting += as_list(node.get("allOf"))
        return found

    def _none_of(self, kind: str, nodes: list[Json], depth: int) -> bool:
        """Whether no value of one kind matches all the nodes."""
        if kind == "object":
            required = {str(key) for node in nodes for key in as_list(node.get("required"))}
            return any(
                self._unmatchable([property_of(node, key) for node in nodes], depth + 1)
                for key in sorted(required)
            )
        lists = [
            {value for value in listed(node) if KINDS[type(value)] == kind}
            for node in nodes
            if listed(node) and kind != "array"
        ]
        values = set.intersection(*lists) if lists else None
        if kind == "number":
            least, most = number_range(nodes)
            return least > most if values is None else not any(least <= (v, 0) <= most for v in values)
        if kind in SIZES:
            shortest, longest = (numbers_at(key, nodes) for key in SIZES[kind])
            if max(shortest, default=0) > min(longest, default=math.inf):
                return True
        return values == set()


def without(node: Json, *keys: str) -> Json:
    return {key: value for key, value in node.items() if key not in keys}


def common_kinds(nodes: list[Json]) -> set[str]:
    kinds = set(KINDS.values())
    for node in nodes:
        if "type" in node:
            kinds &= {"number" if kind == "integer" else kind for kind in type_names(node)}
        if values := listed(node):
            kinds &= {KINDS[type(value)] for value in values}
    return kinds


def numbers_at(key: str, nodes: list[Json]) -> list[float]:
    return [node[key] for node in nodes if type(node.get(key)) in (int, float)]


def number_range(nodes: list[Json]) -> tuple[Bound, Bound]:
    lower = [
        (n, side) for key, side in (("minimum", 0), ("exclusiveMinimum", 1)) for n in numbers_at(key, nodes)
    ]
    upper = [
        (n, side) for key, side in (("maximum", 0), ("exclusiveMaximum", -1)) for n in numbers_at(key, nodes)
    ]
    return max(lower, default=(-math.inf, 0)), min(upper, default=(math.inf, 0))
