"""The tools of a chat request, and the choice among them. To the model each is a plain function."""

from typing import Literal

import msgspec
from msgspec import Struct

from candelabra.api.http.transport import Json
from candelabra.api.tools import InputFormat, Tool, ToolChoice, custom_tool
from candelabra.errors import RequestError


class Function(Struct):
    name: str
    description: object = None
    parameters: Json | None = None
    strict: bool | None = None


class CustomFormat(Struct):
    grammar: InputFormat | None = None


class Custom(Struct):
    """A tool that takes free text."""

    name: str
    description: str | None = None
    format: CustomFormat | None = None


class ChatTool(Struct):
    type: Literal["function", "custom"] = "function"
    function: Json | None = None  # kept as it came, as a template shows its keys in their order
    custom: Custom | None = None

    def tool(self) -> Tool:
        if self.type == "custom" and (custom := self.custom):
            grammar = custom.format.grammar if custom.format else None
            return custom_tool(custom.name, custom.description or "", grammar)
        if self.type == "custom" or self.function is None:
            raise RequestError(f"a tool of type `{self.type}` needs the field `{self.type}`", "tools")
        try:
            function = msgspec.convert(self.function, Function)
        except msgspec.ValidationError as error:
            raise RequestError(f"a tool's `function` is not valid: {error}", "tools") from None
        spec = {"type": self.type, "function": self.function}
        parameters = function.parameters or {"properties": {}}
        return Tool(function.name, parameters, bool(function.strict), spec, eager=True)


class ToolName(Struct):
    name: str


class NamedTool(Struct):
    function: ToolName | None = None
    custom: ToolName | None = None

    @property
    def name(self) -> str:
        if not (named := self.function or self.custom):
            raise RequestError(
                "each of `allowed_tools` needs the field `function` or `custom`", "tool_choice"
            )
        return named.name


class Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class ChatToolChoice(NamedTool, kw_only=True):
    type: Literal["function", "custom", "allowed_tools"]
    allowed_tools: Allowed | None = None

    def choice(self) -> ToolChoice:
        if self.type == "allowed_tools" and (allowed := self.allowed_tools):
            return ToolChoice(allowed.mode, tuple(tool.name for tool in allowed.tools))
        if named := {"function": self.function, "custom": self.custom}.get(self.type):
            return ToolChoice("required", (named.name,), parallel=False)
        raise RequestError(
            f"`tool_choice` of type `{self.type}` needs the field `{self.type}`", "tool_choice"
        )
