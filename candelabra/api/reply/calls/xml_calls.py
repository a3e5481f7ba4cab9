"""Qwen's form, where values stand bare between tags and only the tool's schema tells their types.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

import json
from typing import Any

from candelabra.api.grammar import schemas
from candelabra.api.grammar.lark import STATE_BITS, Lark, either, literal
from candelabra.api.http.transport import Json
from candelabra.api.reply.calls.syntax import CallSyntax
from candelabra.api.reply.calls.xml_reader import (
    CALL,
    END_CALL,
    END_FUNCTION,
    END_VALUE,
    FUNCTION,
    KEY,
    PARAMETER,
)
from candelabra.errors import RequestError


class XmlCalls(CallSyntax):
    openers = (CALL,)
    inner_tags = (END_CALL,)

    def write(self, calls: list[Json]) -> str:
        def parameter(key: str, value: Any) -> str:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            return f"{PARAMETER}{key}>\n{text}{END_VALUE}\n"

        return "\n".join(
            f"{CALL}\n{FUNCTION}{call['function']['name']}>\n"
            + "".join(parameter(*item) for item in call["function"]["arguments"].items())
            + f"{END_FUNCTION}\n{END_CALL}"
            for call in calls
        )

    def grammar(self, lark: Lark, tools: dict[str, Json | None], parallel: bool) -> str:
        text, newline = lark.up_to(END_VALUE), literal("\n")
        anything = lark.rule(rf"{literal(PARAMETER)} /[^<>\n]+>\n/ {text} {newline}")

        def parameter(key: str, schema: Any, root: Json) -> str:
            if not KEY.fullmatch(key):
                raise RequestError(f"this model cannot write a parameter named {key!r}", "tools")
            words = schemas.spellings(schema, root)
            if words is None:
                value = f"{lark.json(schemas.detached(schema, root))} {literal(END_VALUE)}"
            else:
                value = text if None in words else either(literal(f"{word}{END_VALUE}") for word in words)
            head = literal(f"{PARAMETER}{key}>\n")
            return lark.rule(f"{head} {value} {newline}")

        def parameters(root: Json | None) -> str:
            if root is None:
                return f"{anything}*"
            if any("anyOf" in node or "oneOf" in node for node in schemas.branches(root, root)):
                raise RequestError("this model's calls cannot be held to a choice between objects", "tools")
            found = schemas.parameters(root)
            if not found.schemas and found.others in (True, {}):
                return f"{anything}*"
            rules = {key: parameter(key, schema, root) for key, schema in found.allowed.items()}
            if lark.any_order and 1 < len(rules) <= STATE_BITS:
                return lark.each_once(list(rules.values()), {rules[key] for key in found.required})
            return " ".join(rule if key in found.required else f"{rule}?" for key, rule in rules.items())

        functions = (
            literal(f"\n{FUNCTION}{name}>\n") + " " + parameters(root) for name, root in tools.items()
        )
        call = lark.rule(f"{either(functions)} {literal(END_FUNCTION)} {newline} {lark.tag(END_CALL)}")
        return f"{call} ({newline} {lark.tag(CALL)} {call})*" if parallel else call

    def unenforced_keyword(self, parameters: Json) -> str | None:
        """The grammar holds each parameter to its schema, and knows which are required. That is all."""
        return schemas.keyword_over_parameters(parameters)
