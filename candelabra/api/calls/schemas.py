"""What a JSON schema says about a value that is written without quotes. The schema may be nonsense."""

from collections.abc import Iterator
from typing import Any

from candelabra.api.references import follow
from candelabra.api.transport import Json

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
    return value if isinstance(value, list) else [] if value is None else [value]


def listed(node: Json) -> list[Any]:
    return [node["const"]] if "const" in node else as_list(node.get("enum"))


def properties(root: Json) -> Json:
    found: Json = {}
    for node in branches(root, root):
        if isinstance(own := node.get("properties"), dict):
            found |= {key: schema for key, schema in own.items() if key not in found}
    return found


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
    """The bare texts that satisfy a schema, with None for "any". No list if it takes JSON to say which."""
    found: list[str | None] = []
    for node in branches(schema, root):
        keys, values = node.keys() - NOTES, listed(node)
        if keys in ({"$ref"}, {"anyOf"}):
            continue
        if not keys or keys - {"type", "enum", "const"}:
            return None
        if values and all(value is None or isinstance(value, str) for value in values):
            found += [word for value in values for word in (WORDS["null"] if value is None else [value])]
        elif not values and all(kind in ("string", *WORDS) for kind in as_list(node.get("type"))):
            found += [word for kind in as_list(node.get("type")) for word in WORDS.get(kind, [None])]
        else:
            return None
    return found or None


def detached(schema: Any, root: Json) -> Json:
    """A part of `root` as a schema of its own, in which references still lead where they did."""
    moved = rebased(schema)
    if moved == schema:
        return {"allOf": [schema]}
    return {"allOf": [moved], "$defs": {"root": rebased({k: v for k, v in root.items() if k != "$id"})}}


def rebased(node: Any) -> Any:
    if isinstance(node, list):
        return [rebased(item) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: rebased(value) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = "#/$defs/root" + reference[1:]
    return moved
