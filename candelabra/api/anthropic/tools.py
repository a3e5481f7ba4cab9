"""The tools of a Messages request. To the model each is a plain function."""

import json
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from candelabra.api.anthropic.client_tools import arguments_of
from candelabra.api.http.transport import Json
from candelabra.api.prompt.conversation import paragraphs
from candelabra.api.tools import (
    Tool,
    ToolChoice,
    check_callers,
    describe,
    function_tool,
    note_hosted_tools,
    refuse_tool,
)
from candelabra.errors import RequestError

TOOLSETS = ("browser_toolset", "computer_toolset")  # the client runs them, but they are not single tools


class MessagesTool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None
    allowed_callers: list[str] | None = None
    display_width_px: int | None = None
    display_height_px: int | None = None
    enable_zoom: bool | None = None
    max_wait_seconds: int | None = None

    def tool(self, eager: bool) -> Tool | None:
        """None for one that a vendor runs."""
        if self.type in (None, "custom"):
            if self.input_schema is None:
                raise RequestError("a tool needs an `input_schema`", "tools")
            description, schema = self.description or "", self.input_schema
        elif self.type.startswith(TOOLSETS):
            refuse_tool(self.type)
        elif arguments := arguments_of(self.type, zoom=bool(self.enable_zoom)):
            description, schema = describe(arguments)
        else:
            return None
        check_callers(self.allowed_callers)
        tool = function_tool(self.name, paragraphs(description, *self._notes()), schema, self.strict)
        return replace(
            tool, eager=eager if self.eager_input_streaming is None else self.eager_input_streaming
        )

    def _notes(self) -> list[str]:
        notes = [
            f"Example: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples or ()
        ]
        if self.display_width_px and self.display_height_px:
            notes.append(f"The screen is {self.display_width_px} by {self.display_height_px} pixels.")
        if self.max_wait_seconds:
            notes.append(f"A wait lasts at most {self.max_wait_seconds} seconds.")
        return notes


def functions(tools: list[MessagesTool], eager: bool) -> list[Tool]:
    """`eager` is the default for `eager_input_streaming`."""
    found = [(tool, tool.tool(eager)) for tool in tools]
    note_hosted_tools(frozenset(tool.type or "" for tool, function in found if function is None))
    return [function for _, function in found if function]


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", (self.name,), parallel=False)
        return ToolChoice(
            "required" if self.type == "any" else self.type, None, not self.disable_parallel_tool_use
        )
