r"""Keep a model from getting around a property's schema by spelling its key with \u.

llguidance takes "\u0061" for another key than "a", and lets it have any value that other keys may have.
"""

import json
import re

from candelabra.api.grammar.schemas import subschemas
from candelabra.api.http.transport import Json
from candelabra.errors import RequestError

ALL_BUT_U = 'nrbtf\\"'  # a value of llguidance's `json_allowed_escapes`
NEGATED_CLASS = re.compile(r"\[\^[^\[\]]*\]")
# A control character that JSON can write only with \u, as JSON or a regular expression spells it.
CONTROL = re.compile(r"\\(u\{?00|x\{?)([01][0-9a-fA-F]|7[fF])|(?<!\\)\\\\[av]")


def escape_options(schema: Json) -> Json:
    """Where other keys are allowed, that escape is not."""
    nodes = list(subschemas(schema))
    if not any(map(allows_other_keys, nodes)):
        return {}
    for node in nodes:
        if keyword := demands_control_character(node):  # llguidance would then leave it out
            raise RequestError(
                f"a schema cannot be enforced: a control character in its `{keyword}` needs "
                "`additionalProperties: false` in each of its objects"
            )
    return {"json_allowed_escapes": ALL_BUT_U}


def allows_other_keys(node: Json) -> bool:
    """Whether an object's schema has rules for some keys, and admits keys that it does not list."""
    is_open = node.get("additionalProperties") is not False
    return "patternProperties" in node or (is_open and ("properties" in node or "required" in node))


def demands_control_character(node: Json) -> str | None:
    for keyword in "const", "enum", "required", "properties", "pattern", "patternProperties":
        value = node.get(keyword)
        text = json.dumps(list(value) if isinstance(value, dict) and keyword != "const" else value)
        if CONTROL.search(NEGATED_CLASS.sub("", text) if keyword.startswith("pattern") else text):
            return keyword
    return None
