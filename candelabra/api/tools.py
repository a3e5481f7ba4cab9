"""The tools that a request offers, in any dialect."""

import inspect
import logging
import re
from functools import cache, lru_cache
from typing import Literal, NoReturn

import msgspec
from msgspec import Struct

from candelabra.api.http.transport import Json
from candelabra.errors import RequestError

log = logging.getLogger(__name__)

ToolMode = Literal["auto", "none", "required"]

NAME_LETTER = r'[^\s<>"\\{}\[\]]'  # any other would end the name in some model's syntax
INPUT = "input"  # a custom tool takes free text, which the model writes as this one parameter


class Tool(Struct, frozen=True):
    """A function that the model may call."""

    name: str
    parameters: Json
    strict: bool
    spec: Json  # what the template shows
    eager: bool = False  # a stream may pass on a call's arguments before they are known to be whole
    argument_type: type = dict  # a call whose arguments are not of this type is not whole

    def __post_init__(self) -> None:
        if not re.fullmatch(NAME_LETTER + "{1,256}", self.name):
            raise RequestError(
                f"the tool name {self.name[:300]!r} must have 1 to 256 characters, "
                "and no space, quote, backslash or bracket",
                "tools",
            )


class ToolChoice(Struct, frozen=True):
    """Whether the model may or must call a tool, which ones, and whether several at once."""

    mode: ToolMode = "auto"
    names: tuple[str, ...] | None = None  # the only tools that may be called
    parallel: bool = True


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Tool:
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return Tool(name, parameters, bool(strict), {"type": "function", "function": function})


class InputFormat(Struct):
    """The grammar of a custom tool's text."""

    syntax: str = ""
    definition: str = ""


def custom_tool(name: str, description: str, grammar: InputFormat | None, strict: bool | None = None) -> Tool:
    """A regular expression is enforced. Any grammar is shown."""
    text: Json = {"type": "string"}
    if grammar and grammar.definition:
        note = f"`{INPUT}` must follow this {grammar.syntax} grammar:\n{grammar.definition}"
        description = f"{description}\n\n{note}" if description else note
        if grammar.syntax == "regex":
            text["pattern"], strict = f"^(?:{grammar.definition})$", True
    parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
    return function_tool(name, description, parameters, strict)


@cache
def describe(arguments: type[Struct]) -> tuple[str, Json]:
    """The description and the schema of a tool whose arguments are these."""
    _, schemas = msgspec.json.schema_components([arguments], ref_template="#/$defs/{name}")
    for schema in schemas.values():
        del schema["title"]
    root = schemas.pop(arguments.__name__)
    return inspect.cleandoc(root.pop("description")), root | ({"$defs": schemas} if schemas else {})


def check_callers(allowed: list[str] | None) -> None:
    if allowed and "direct" not in allowed:
        message = "`allowed_callers` must include `direct`: this server runs no code that could call a tool"
        raise RequestError(message, "tools", "unsupported_parameter")


def refuse_tool(kind: str) -> NoReturn:
    raise RequestError(f"a tool of type `{kind[:100]}` is not supported", "tools", "unsupported_parameter")


@lru_cache(64)  # an agent repeats its tools with every request
def note_hosted_tools(kinds: frozenset[str]) -> None:
    if kinds:
        log.warning("leaving out tools that only a vendor's servers can run: %.300r", sorted(kinds))
