"""Read what a JSON schema says about a value. The schema comes from a client, and may be nonsense."""

from collections.abc import Iterator
from typing import Any

from candelabra.api.grammar.references import follow
from candelabra.api.http.transport import Json

KINDS = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
WORDS = {"null": ("null", "None"), "boolean": ("true", "false", "True", "False")}  # Qwen3.5 writes Python's
NOTES = {"title", "description", "default", "examples", "deprecated", "$comment"}


def branches(schema: Any, root: Json) -> Iterator[Json]:
    """The schema and all those that it refers to or combines, each once."""
    waiting, seen = [schema], set()
    while waiting:
        node = waiting.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        if isinstance(reference := node.get("$ref"), str):
            waiting.append(follow(reference, root))
        for key in "anyOf", "oneOf", "allOf":
            waiting += reversed(as_list(node.get(key)))


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def listed(node: Json) -> list[Any]:
    """The values of a `const` or an `enum`."""
    return [node["const"]] if "const" in node else as_list(node.get("enum"))


def properties(root: Json) -> Json:
    found: Json = {}
    for node in branches(root, root):
        if isinstance(own := node.get("properties"), dict):
            found |= {key: schema for key, schema in own.items() if key not in found}
    return found


def parameter(key: str, root: Json) -> Any:
    """All that a schema without alternatives demands of one property."""
    found = [demand for node in branches(root, root) if (demand := property_of(node, key)) is not True]
    if any(demand is False for demand in found):
        return False
    if len(found) > 1:
        return {"allOf": found}
    return found[0] if found else True


def property_of(node: Json, key: str) -> Any:
    """The schema that one object's schema has for a key, or True if that takes matching its patterns."""
    if isinstance(own := node.get("properties"), dict) and key in own:
        return own[key]
    return True if "patternProperties" in node else node.get("additionalProperties", True)


def kinds(schema: Any, root: Json) -> set[str]:
    """The kinds of value allowed: all of them, if the schema names none."""
    found: set[str] = set()
    for node in branches(schema, root):
        found.update("number" if kind == "integer" else str(kind) for kind in as_list(node.get("type")))
        found.update(KINDS[type(value)] for value in listed(node))
        if node.get("nullable") is True:
            found.add("null")
    return found & set(KINDS.values()) or set(KINDS.values())


def spellings(schema: Any, root: Json) -> list[str | None] | None:
    """The texts without quotes that satisfy a schema, where None in the list stands for any text.

    None in place of the list means that the value must be written as JSON.
    """
    found: list[str | None] = [None] if schema is True else []
    for node in branches(schema, root):
        keys, values = node.keys() - NOTES, listed(node)
        if keys in ({"$ref"}, {"anyOf"}):
            continue
        if not keys or keys - {"type", "enum", "const"}:
            return None
        if values and lists_words(node):
            found += [word for value in values for word in (WORDS["null"] if value is None else [value])]
        elif keys == {"type"} and all(kind in ("string", *WORDS) for kind in as_list(node.get("type"))):
            found += [word for kind in as_list(node.get("type")) for word in WORDS.get(kind, [None])]
        else:
            return None
    return found or None


def lists_words(node: Json) -> bool:
    """Whether each value of an `enum` or `const` fits the schema, and reads as itself if written bare."""
    values, types = listed(node), set(map(str, as_list(node.get("type"))))
    texts = [value for value in values if isinstance(value, str)]
    used = {KINDS[type(value)] for value in values}
    allowed = types or used
    if ("enum" in node and "const" in node) or not used <= allowed or not allowed <= {"string", "null"}:
        return False
    if "null" in types - used and any(text.strip() in WORDS["null"] for text in texts):
        return False
    return not any("</parameter>" in text for text in texts)


def detached(schema: Any, root: Json) -> Json:
    """A part of `root` as a schema of its own, in which references still lead where they did."""
    moved = rebased(schema)
    if moved == schema:
        return {"allOf": [schema]}
    return {"allOf": [moved], "$defs": {"root": rebased({k: v for k, v in root.items() if k != "$id"})}}


def rebased(node: Any) -> Any:
    """A copy whose references lead into `$defs.root`."""
    if isinstance(node, list):
        return [rebased(item) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: rebased(value) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = "#/$defs/root" + reference[1:]
    return moved
