"""Restate a schema in the keywords that llguidance has, and tell what had to be left out."""

import json
from copy import deepcopy
from itertools import islice, permutations
from typing import Any, NamedTuple

from candelabra.api.grammar import formats
from candelabra.api.grammar.lark import schema_error, without_notes
from candelabra.api.grammar.patterns import restate
from candelabra.api.grammar.schemas import NOTES, as_list, branches, finite_values, subschemas, type_names
from candelabra.api.http import limits
from candelabra.api.http.transport import Json
from candelabra.api.workers.pausable import yield_point

# No grammar of llguidance's holds these. Under a `$schema` whose draft lacks one, it would not even say so.
UNSUPPORTED = {
    *("not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
    *("contains", "minContains", "maxContains", "unevaluatedItems", "uniqueItems"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("divisibleBy", "disallow", "extends"),
}
TEXT_KEYWORDS = {"type", "pattern", "format", "minLength", "maxLength"}
MOST_SET_MEMBERS = 4  # a set is enforced by listing every arrangement, and four members have 65


class Fault(NamedTuple):
    """A keyword that is not enforced, or not in full."""

    keyword: str
    reason: str = "is not supported"


class Translation:
    """`schema` allows only what the original does, apart from the `faults`.

    Each new demand is added to a node's `allOf`, so a `$ref` still finds there what it pointed to.
    """

    def __init__(self, original: Json) -> None:
        limits.GRAMMAR.check(len(json.dumps(without_notes(original), ensure_ascii=False)))
        self._original, self._pattern_size = original, 0
        self.schema, self.faults = deepcopy(original), list[Fault]()
        for node in list(subschemas(self.schema)):
            yield_point()
            self._type(node)
            self._text(node)
            self._keys(node)
            self._set(node)
            if node.get("not") in ({}, True):  # zod's `never` and `undefined`
                del node["not"]
                demand(node, False)
            for keyword in sorted(UNSUPPORTED.intersection(node)):
                self._leave_out(node, keyword)

    def _leave_out(self, node: Json, keyword: str, reason: str = "is not supported") -> None:
        del node[keyword]
        self.faults.append(Fault(keyword, reason))

    def _type(self, node: Json) -> None:
        nullable = node.pop("nullable", None) is True  # OpenAPI's way to add the type null
        if not (names := type_names(node)):
            return
        if nullable and "null" not in names:
            names.append("null")
            if isinstance(node.get("enum"), list):
                node["enum"] = [*node["enum"], None]
        node["type"] = names if len(names) > 1 else names[0]

    def _text(self, node: Json) -> None:
        if "type" in node and "string" not in type_names(node):
            return
        self._format(node)
        if isinstance(node.get("pattern"), str):
            self._pattern(node)
        elif node.get("contentEncoding") == "base64":
            node["pattern"] = formats.BASE64

    def _format(self, node: Json) -> None:
        name = node.get("format")
        if not isinstance(name, str) or name in formats.BUILT_IN:
            return
        has_pattern = any("pattern" in part for part in branches(node, {}))
        if name in formats.ANY_TEXT or (has_pattern and name not in formats.STANDARD):
            del node["format"]
        elif name in formats.PATTERNS:
            node["pattern"] = formats.PATTERNS[node.pop("format")]
        elif name in formats.CHOICES:
            demand(node, {"anyOf": [{"format": option} for option in formats.CHOICES[node.pop("format")]]})
        else:
            self._leave_out(node, "format", f"{name[:100]!r} is not supported")

    def _pattern(self, node: Json) -> None:
        pattern, implied = node["pattern"], formats.IMPLIED_STARTS.get(str(node.get("format")))
        self._count(pattern)
        if implied and pattern.startswith(implied):
            pattern = "^" + pattern.removeprefix(implied)
        patterns, complete = restate(pattern)
        demands = [{"pattern": each} for each in patterns]
        beside = {key: node[key] for key in ("format", "minLength", "maxLength") if key in node}
        error = schema_error(beside | {"type": "string", "allOf": demands})
        if error and "Unsatisfiable" not in error:
            self._leave_out(node, "pattern", f"does not compile: {error}")
            return
        node |= demands.pop()
        demand(node, *demands)
        if not complete:
            self.faults.append(Fault("pattern", r"has a lookaround or a `\b` where none is supported"))

    def _count(self, pattern: str) -> None:
        """Patterns are compiled one by one, and a `$ref` can bring in the same one many times."""
        self._pattern_size += len(pattern)
        limits.GRAMMAR.check(self._pattern_size)

    def _keys(self, node: Json) -> None:
        patterns = node.get("patternProperties")
        if isinstance(patterns, dict) and (error := self._key_error(list(patterns))):
            self._leave_out(node, "patternProperties", f"does not compile: {error}")
            node.pop("additionalProperties", None)  # or it would apply to the keys that match, too
        if "propertyNames" in node and self._property_names(node):
            del node["propertyNames"]

    def _property_names(self, node: Json) -> bool:
        """Hold the keys to their schema as far as can be, and say whether that is all the way."""
        names, closed = node["propertyNames"], {"additionalProperties": False}
        if (values := finite_values(names, self._original, limits.PROPERTIES.most)) is not None:
            demand(node, {"properties": {key: True for key in values if isinstance(key, str)}} | closed)
            return True
        found = (part for part in branches(names, self._original) if part.keys() - NOTES != {"$ref"})
        parts = list(islice(found, 2))
        if len(parts) != 1 or not parts[0].keys() - NOTES <= TEXT_KEYWORDS:
            return names is True
        if not (patterns := key_patterns(parts[0])):
            return patterns is not None
        # llguidance takes only patterns that no key matches together, so one has to do.
        if "patternProperties" in node or self._key_error(patterns[:1]):
            return False
        demand(node, {"patternProperties": {patterns[0]: True}} | closed)
        return len(patterns) == 1

    def _key_error(self, patterns: list[str]) -> str:
        self._count("".join(patterns))
        return schema_error({"type": "object", "patternProperties": dict.fromkeys(patterns, True)})

    def _set(self, node: Json) -> None:
        if "uniqueItems" not in node:
            return
        members = finite_values(node.get("items"), self._original, MOST_SET_MEMBERS)
        if not node["uniqueItems"] or node.get("maxItems") in (0, 1):
            del node["uniqueItems"]
        elif members and node.get("type") == "array" and "prefixItems" not in node:
            del node["uniqueItems"]
            sizes = range(len(members) + 1)
            demand(node, {"enum": [list(each) for size in sizes for each in permutations(members, size)]})


def demand(node: Json, *schemas: Any) -> None:
    if schemas:
        node["allOf"] = [*as_list(node.get("allOf")), *schemas]


def key_patterns(names: Json) -> list[str] | None:
    """A string's demands as patterns, the most telling first. None if one of them has no pattern."""
    patterns = [names["pattern"]] if "pattern" in names else []
    if "format" in names:
        patterns.append(formats.PATTERNS.get(str(names["format"])))
    if "minLength" in names or "maxLength" in names:
        patterns.append(f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$")
    is_text = "string" in (type_names(names) or ["string"])
    return patterns if is_text and all(isinstance(pattern, str) for pattern in patterns) else None
