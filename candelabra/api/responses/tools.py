"""The Responses API's kinds of tool. To the model each is a plain function."""

import json
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from candelabra.api.http import limits
from candelabra.api.http.transport import Json
from candelabra.api.prompt.conversation import paragraphs
from candelabra.api.responses.client_tools import ARGUMENTS
from candelabra.api.tools import (
    InputFormat,
    Tool,
    ToolChoice,
    ToolMode,
    check_callers,
    custom_tool,
    describe,
    function_tool,
    note_hosted_tools,
    refuse_tool,
)
from candelabra.errors import RequestError


class Skill(Struct):
    name: str = ""
    description: str = ""
    path: str = ""


class Environment(Struct):
    type: str
    skills: list[Skill] | None = None


class ResponsesTool(Struct, omit_defaults=True):
    type: str
    name: str = ""
    namespace: str | None = None  # only in a tool choice
    description: str | None = None
    parameters: Json | None = None
    output_schema: Json | None = None
    strict: bool | None = None
    allowed_callers: list[str] | None = None
    format: InputFormat | None = None
    tools: "list[ResponsesTool]" = []
    execution: str | None = None
    environment: str | Environment | None = None  # a computer's operating system, or where a shell runs
    display_width: int | None = None
    display_height: int | None = None

    @property
    def runs_on_client(self) -> bool:
        if isinstance(self.environment, Environment):
            return self.environment.type == "local"
        return self.type in ("function", "custom", *ARGUMENTS) or self.execution == "client"

    def function(self, name: str, preface: str) -> Tool:
        check_callers(self.allowed_callers)
        if arguments := ARGUMENTS.get(self.type):
            # The tool's own item can hold no other arguments, so a grammar keeps the model to these.
            description, schema = describe(arguments)
            tool = function_tool(name, paragraphs(description, *self._notes()), schema, strict=True)
            return replace(tool, argument_type=arguments)
        if self.type not in ("function", "custom", "tool_search"):
            refuse_tool(self.type)
        description = paragraphs(preface, self.description or "", *self._notes())
        if self.type == "custom":
            return custom_tool(name, description, self.format, self.strict)
        tool = function_tool(name, description, self.parameters, self.strict)
        return replace(tool, eager=self.type == "function")

    def _notes(self) -> Iterator[str]:
        if self.output_schema:
            yield f"Its output is JSON with this schema: {json.dumps(self.output_schema, ensure_ascii=False)}"
        if self.display_width and self.display_height:
            yield f"The screen is {self.display_width} by {self.display_height} pixels."
        if isinstance(self.environment, str):
            yield f"The environment is {self.environment}."
        elif self.environment:
            for skill in self.environment.skills or ():
                yield f"The skill {skill.name}, whose instructions are in {skill.path}: {skill.description}"


class ResponsesToolChoice(ResponsesTool):
    mode: Literal["auto", "required"] = "auto"


class Origin(Struct, frozen=True):
    """The name, namespace and type under which the client knows a function that the model sees."""

    name: str
    namespace: str | None = None
    type: str = "function"


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def flatten(tools: list[ResponsesTool]) -> list[tuple[Tool, Origin]]:
    """Every tool that the client runs, as a plain function, out of its namespace."""
    hosted = set()

    def walk(tools: list[ResponsesTool], group: ResponsesTool | None) -> Iterator[tuple[Tool, Origin]]:
        for tool in tools:
            if tool.type == "namespace":
                yield from walk(tool.tools, tool)
            elif tool.runs_on_client:
                name = tool.name if tool.type in ("function", "custom") else tool.type
                origin = Origin(name, group.name if group else None, tool.type)
                preface = group.description if group and tool is tools[0] else None  # once is enough
                yield tool.function(flat_name(name, origin.namespace), preface or ""), origin
            else:
                hosted.add(tool.type)

    found = list(walk(tools, None))
    limits.TOOLS.check(len(found), "tools")
    note_hosted_tools(frozenset(hosted))
    # A search may find a tool that is listed already.
    return list({tool.name: (tool, origin) for tool, origin in found}.values())


def tool_choice(choice: ToolMode | ResponsesToolChoice) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice)
    if choice.type == "allowed_tools":
        return ToolChoice(
            choice.mode, tuple(chosen_name(tool) for tool in choice.tools if tool.runs_on_client)
        )
    if choice.type == "mcp":  # its `name` is that of a tool on an MCP server, not of one of the functions
        raise RequestError("`tool_choice` names an MCP tool, which only a vendor can run", "tool_choice")
    return ToolChoice("required", (chosen_name(choice),), parallel=False)


def chosen_name(tool: ResponsesTool) -> str:
    return flat_name(tool.name or tool.type, tool.namespace)
