"""Turn a demand on a reply's form, or on its calls, into a grammar that is known to compile."""

import re
from typing import Any, Literal

from llguidance import LLMatcher, LLParserLimits
from msgspec import Struct

from candelabra.api.grammar.lark import ANYTHING, Lark, either, literal, regex
from candelabra.api.grammar.schemas import as_list
from candelabra.api.grammar.strict import strict_schema
from candelabra.api.http import limits
from candelabra.api.http.transport import Json
from candelabra.api.prompt.conversation import CLOSE, OPEN
from candelabra.api.prompt.tokenizer import Tokenizer
from candelabra.api.reply.calls.syntax import CallSyntax
from candelabra.api.tools import Tool, ToolChoice
from candelabra.errors import RequestError

GAP = r"/\n{1,2}/?"  # after the reasoning
# Text that the parser could take for a call without an opener. It also reads a call whose first key is
# `type` or `id`, one whose keys are spelled with escapes, and one that follows reasoning.
BARE_CALL = (
    r'/(\n*<think>(?s:.*)<\/think>)?\s*(\[\s*)?\{\s*"'
    r'((name|arguments|parameters)"|[a-z]*\\u|(type|id)"(?s:.*)("(arguments|parameters)"|\\u00[67]))(?s:.*)/'
)

# What the grammar must allow before the answer: nothing, the gap, the rest of the reasoning, or all of it.
Lead = Literal["nothing", "gap", "reasoning", "optional reasoning"]


class Shape(Struct, frozen=True):
    """What the text of a reply must be."""

    kind: Literal["schema", "regex", "choice"]
    value: Any
    param: str  # the field that asked
    strict: bool = False  # the client wants every keyword of the schema enforced, or an error

    def grammar(self, lark: Lark) -> str:
        if self.kind == "schema":
            what = f"`{self.param}`"
            return lark.json(strict_schema(self.value, what, self.param) if self.strict else self.value)
        return regex(self.value) if self.kind == "regex" else either(map(literal, self.value))


class AllowedCalls(Struct, frozen=True):
    """The calls that a reply may make."""

    syntax: CallSyntax
    tools: list[Tool]
    choice: ToolChoice

    @property
    def need_grammar(self) -> bool:
        choice = self.choice
        return (
            choice.mode == "required" or choice.names is not None or any(tool.strict for tool in self.tools)
        )


class Grammar(Struct, frozen=True):
    text: str
    enforced: frozenset[str]  # the tools whose schemas are in it


def build_grammar(
    tokenizer: Tokenizer, lead: Lead, shape: Shape | None, calls: AllowedCalls | None
) -> Grammar | None:
    if shape is None and not (calls and calls.need_grammar):
        return None
    schemas = {tool.name: enforceable(tool, calls, tokenizer) for tool in calls.tools} if calls else {}
    try:
        return assemble(tokenizer, lead, shape, calls, schemas)
    except RequestError:  # together the schemas may be too large, and only the strict ones are promised
        strict = schemas | {tool.name: None for tool in calls.tools if not tool.strict} if calls else {}
        if strict == schemas:
            raise
        return assemble(tokenizer, lead, shape, calls, strict)


def assemble(
    tokenizer: Tokenizer,
    lead: Lead,
    shape: Shape | None,
    calls: AllowedCalls | None,
    schemas: dict[str, Json | None],
) -> Grammar:
    strict = bool(shape and shape.strict) or bool(calls and any(tool.strict for tool in calls.tools))
    lark, options = Lark(tokenizer.added_token, strict), []
    required = calls and calls.choice.mode == "required"
    if shape and not required:
        options.append(shape.grammar(lark))
        check(lark.finish(options[0]), f"`{shape.param}`", shape.param)
    if calls:
        syntax = calls.syntax
        body = syntax.grammar(lark, schemas, calls.choice.parallel)
        if required or shape:
            options.append(f"{lark.tag(syntax.openers[0])} {body}" if syntax.announced else body)
        else:
            options += text_then_calls(lark, syntax, body)
    text = lark.finish(f"{lead_in(lark, lead)} {either(options)}")
    if calls:
        check(text, "the tools", "tools")
    return Grammar(text, frozenset(name for name, schema in schemas.items() if schema is not None))


def enforceable(tool: Tool, calls: AllowedCalls, tokenizer: Tokenizer) -> Json | None:
    """A strict tool's schema must compile. Another's is used for a forced call, if it does."""
    if not tool.strict and calls.choice.mode != "required":
        return None
    lark, what = Lark(tokenizer.added_token, tool.strict), f"the schema of the tool {tool.name!r}"
    schema = strict_parameters(tool.parameters, calls.syntax, what) if tool.strict else tool.parameters
    try:
        forms = lark.json(schema), calls.syntax.grammar(lark, {tool.name: schema}, False)
        check(lark.finish(either(forms)), what, "tools")
    except RequestError:
        if tool.strict:
            raise
        return None
    return schema


def strict_parameters(parameters: Json, syntax: CallSyntax, what: str) -> Json:
    if keyword := syntax.unenforced_keyword(parameters):
        raise RequestError(
            f"{what} cannot be enforced: this model's calls cannot be held to `{keyword}` "
            "where it applies to the arguments as a whole",
            "tools",
        )
    schema = strict_schema(parameters, what, "tools")
    if "object" not in as_list(schema.get("type", "object")):
        raise RequestError(f"{what} cannot be enforced: the `type` of arguments must be object", "tools")
    return schema | {"type": "object"} if "type" in schema else schema


def text_then_calls(lark: Lark, syntax: CallSyntax, body: str) -> list[str]:
    """Free text, in which nothing may pass for a call, and then perhaps calls."""
    banned = [f"({ANYTHING} {either(map(literal, syntax.openers))} {ANYTHING})"]
    if syntax.bare:
        banned.append(BARE_CALL)
    if not syntax.announced:  # the lexer is greedy: text would take the gap, and then no call could follow
        banned.append(r"/\n(?s:.*)/")
    prose = lark.terminal(" & ".join(["/(?s:.+)/", *(f"~{pattern}" for pattern in banned)]))
    if not syntax.announced:
        return [f"{prose}?", body]
    opener = syntax.openers[0]
    head = lark.up_to(opener) if lark.added_token(opener) is None else f"{prose}? {lark.tag(opener)}"
    return [f"{prose}?", f"{head} {body}"]


def lead_in(lark: Lark, lead: Lead) -> str:
    if lead in ("nothing", "gap"):
        return GAP if lead == "gap" else ""
    rest = lark.up_to(CLOSE) if lark.added_token(CLOSE) is None else f"{ANYTHING} {lark.tag(CLOSE)}"
    return f"{rest} {GAP}" if lead == "reasoning" else f"({lark.tag(OPEN)} {rest} {GAP})?"


def check(grammar: str, what: str, param: str) -> None:
    most = LLParserLimits(max_grammar_size=limits.SYMBOLS.most)
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=most)
    if failed:  # the message points into our grammar, which the client never saw
        cause = re.sub(r"^at \d+\(\d+\): |\n +\d+ \| (?s:.*)", "", messages[0]).strip()
        raise RequestError(f"{what} cannot be enforced: {cause[:500]}", param)
