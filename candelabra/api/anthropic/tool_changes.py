"""The blocks that add a tool in mid-conversation, or withdraw one."""

from contextlib import suppress

from msgspec import Struct

from candelabra.api.anthropic.tools import MessagesTool, functions
from candelabra.api.prompt.conversation import note, tool_change
from candelabra.api.tools import Tool
from candelabra.errors import RequestError


class ChangedTool(Struct):
    """A tool's name, or its whole definition."""

    type: str = "tool_reference"
    name: str = ""
    definition: MessagesTool | None = None

    @property
    def function_name(self) -> str:
        """Empty for the tools of an MCP server, which only a vendor calls."""
        if self.definition:
            return self.definition.name
        return self.name if self.type == "tool_reference" else ""

    def as_text(self, is_added: bool) -> str:
        try:
            if self.definition and not functions([self.definition], eager=False):
                return ""
        except RequestError as error:
            return note(f"a tool that was added, as {error}")
        return tool_change(self.function_name, is_added) if self.function_name else ""


def apply_changes(tools: list[Tool], changes: list[tuple[ChangedTool, bool]], eager: bool) -> list[Tool]:
    """The tools that are offered at the end. A change is a tool, and whether it was added."""
    if not changes:
        return tools
    known = {tool.name: tool for tool in tools}
    withdrawn: set[str] = set()
    for changed, is_added in changes:
        (withdrawn.discard if is_added else withdrawn.add)(changed.function_name)
        if changed.definition:
            with suppress(RequestError):  # its block leaves a note
                known |= {tool.name: tool for tool in functions([changed.definition], eager)}
    return [tool for name, tool in known.items() if name not in withdrawn]
