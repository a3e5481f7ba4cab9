"""The Responses API's kinds of tool. To the model each is a plain function."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from candelabra.api.history import paragraphs
from candelabra.api.tools import Tool, ToolChoice, ToolMode, function_tool, note_hosted_tools
from candelabra.api.transport import Json

# A custom tool takes free text, which the model writes as this one parameter.
INPUT = "input"
FREE_TEXT = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}


class InputFormat(Struct):
    syntax: str = ""
    definition: str = ""


class ResponsesTool(Struct):
    type: str
    name: str = ""
    namespace: str | None = None  # only in a tool choice
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: "list[ResponsesTool]" = []


class ResponsesToolChoice(ResponsesTool):
    mode: Literal["auto", "required"] = "auto"


class Origin(Struct, frozen=True):
    """How the client knows a function."""

    name: str
    namespace: str | None = None
    custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def flatten(tools: list[ResponsesTool]) -> list[tuple[Tool, Origin]]:
    hosted = set()

    def walk(tools: list[ResponsesTool], group: ResponsesTool | None) -> Iterator[tuple[Tool, Origin]]:
        for tool in tools:
            if tool.type == "namespace":
                yield from walk(tool.tools, tool)
            elif tool.type in ("function", "custom"):
                origin = Origin(tool.name, group.name if group else None, tool.type == "custom")
                first = group.description if group and tool is tools[0] else None  # once is enough
                description = paragraphs(first or "", tool.description or "", format_note(tool.format))
                parameters = FREE_TEXT if origin.custom else tool.parameters
                name = flat_name(origin.name, origin.namespace)
                yield function_tool(name, description, parameters, tool.strict), origin
            else:
                hosted.add(tool.type)

    found = list(walk(tools, None))
    note_hosted_tools(frozenset(hosted))
    return found


def format_note(form: InputFormat | None) -> str:
    if not form or not form.definition:
        return ""
    return f"`{INPUT}` must follow this {form.syntax} grammar:\n{form.definition}"


def tool_choice(choice: ToolMode | ResponsesToolChoice, parallel: bool) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice, None, parallel)
    if choice.type == "allowed_tools":
        own = (tool for tool in choice.tools if tool.type in ("function", "custom"))
        return ToolChoice(choice.mode, tuple(flat_name(tool.name, tool.namespace) for tool in own), parallel)
    return ToolChoice("required", (flat_name(choice.name or choice.type, choice.namespace),), parallel=False)
