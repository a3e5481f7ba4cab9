"""Give the values in a call's arguments the types that the tool's schema asks for."""

import math
from contextlib import suppress
from typing import Any

import msgspec

from candelabra.api.grammar.references import follow
from candelabra.api.grammar.schemas import KINDS, as_list, branches, listed, spellings, type_names
from candelabra.api.http.transport import Json
from candelabra.api.reply.calls.loose_json import decode_loosely, encode

Kinds = frozenset[str]
Path = tuple[str | int, ...]  # the keys and indices that lead from the arguments to a value

ANY_KIND = frozenset(KINDS.values())
WORDS = {"true": True, "false": False, "null": None, "none": None, "": None}  # in any case
# This runs in the event loop, on a client's schema. Past these bounds, values stay as they are written.
MOST_STEPS = 5000  # for each parameter
MOST_DEPTH = 48
LONGEST_TUPLE = 32  # all later items count as one, so that a long list costs no more steps


class TooCostly(Exception):
    """A schema is too large or too deep to be searched."""


def kind_of(value: Any) -> str:
    return "number" if isinstance(value, msgspec.Raw) else KINDS[type(value)]


def fits(reading: Any, kinds: Kinds) -> bool:
    """Whether a text can be taken for this value. One such as the hash 12e4567 is meant as no number."""
    overflows = isinstance(reading, msgspec.Raw) and math.isinf(float(bytes(reading)))
    return kind_of(reading) in kinds and not overflows


class ValueTypes:
    """The kinds of value that one schema allows at each place."""

    def __init__(self, root: Json) -> None:
        self._root, self._steps = root, 0
        self._known: dict[Path, Kinds] = {}

    def at(self, path: Path) -> Kinds:
        if path not in self._known:
            if len(path) == 1:
                self._steps = 0
            try:
                self._known[path] = self._kinds(self._root, path, 0) or ANY_KIND
            except TooCostly:
                self._known[path] = ANY_KIND
        return self._known[path]

    def fitted(self, value: Any, path: Path) -> Any:
        """A value of a kind that is allowed is never changed. Nor is one that no reading makes fit."""
        if len(path) > MOST_DEPTH:
            return value
        value = converted(value, self.at(path))
        if isinstance(value, dict):
            return {key: self.fitted(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.fitted(item, (*path, min(i, LONGEST_TUPLE))) for i, item in enumerate(value)]
        return value

    def _kinds(self, node: Any, path: Path, depth: int) -> Kinds | None:
        """None if the schema says nothing of that place."""
        self._steps += 1 + (len(listed(node)) if isinstance(node, dict) and "type" not in node else 0)
        if depth > MOST_DEPTH or self._steps > MOST_STEPS:
            raise TooCostly
        if not isinstance(node, dict):
            return ANY_KIND if node is True else None
        parts = as_list(node.get("allOf"))
        if isinstance(reference := node.get("$ref"), str):
            parts = [*parts, follow(reference, self._root)]
        demands = [self._kinds(part, path, depth + 1) for part in parts]
        demands.append(self._kinds(inner(node, path[0]), path[1:], depth + 1) if path else own_kinds(node))
        for keyword in "anyOf", "oneOf":
            options = [self._kinds(each, path, depth + 1) for each in as_list(node.get(keyword))]
            demands.append(frozenset().union(*filter(None, options)))
        if not (stated := list(filter(None, demands))):
            return None
        kinds = ANY_KIND.intersection(*stated)
        return kinds | {"null"} if node.get("nullable") is True and not path else kinds


def own_kinds(node: Json) -> Kinds:
    named = ANY_KIND.intersection("number" if name == "integer" else name for name in type_names(node))
    return named or frozenset(KINDS[kind] for kind in set(map(type, listed(node)))) or ANY_KIND


def bare_kinds(schema: Any, root: Json) -> Kinds:
    """The kinds that a grammar lets a parameter have without quotes. Empty if it demands JSON."""
    if spellings(schema, root) is None:
        return frozenset()
    leaves = [node for node in branches(schema, root) if "type" in node or listed(node)]
    return frozenset().union(*map(own_kinds, leaves)) or ANY_KIND


def inner(node: Json, step: str | int) -> Any:
    """The schema of one property or item. None if there is none, or if finding it takes matching patterns."""
    if isinstance(step, str):
        if isinstance(own := node.get("properties"), dict) and step in own:
            return own[step]
        return None if "patternProperties" in node else node.get("additionalProperties")
    first, rest = node.get("prefixItems"), node.get("items")
    if isinstance(rest, list):  # a tuple, in older drafts
        first, rest = rest, node.get("additionalItems")
    if not isinstance(first, list):
        return rest
    if step == LONGEST_TUPLE < len(first):
        return True
    return first[step] if step < len(first) else rest


def converted(value: Any, kinds: Kinds) -> Any:
    if kind_of(value) in kinds:
        return value
    if isinstance(value, str):
        with suppress(ValueError):
            word = value.strip().lower()
            meant = WORDS[word] if word in WORDS else decode_loosely(value)
            meant = converted(meant, kinds)  # it may have been encoded twice
            return meant if fits(meant, kinds) else value
    elif "boolean" in kinds and type(value) is int and value in (0, 1):
        return bool(value)
    elif "string" in kinds and value is not None:  # a number for an id, or an object for a file's content
        return encode(value)
    return value
