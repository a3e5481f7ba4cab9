"""The body of a Responses request, and its translation into a conversation."""

from msgspec.structs import replace

from candelabra.api.common.conversation_body import ConversationBody, TextConfig
from candelabra.api.common.thinking_body import as_config
from candelabra.api.http.transport import Json
from candelabra.api.openai.body import Alternatives
from candelabra.api.openai.parts import Content, joined
from candelabra.api.options import Options
from candelabra.api.prompt.conversation import Conversation, Message
from candelabra.api.responses.items import Item
from candelabra.api.responses.tools import ResponsesTool, ResponsesToolChoice, flatten, tool_choice
from candelabra.api.responses.updates import ToolUpdate
from candelabra.api.tools import Tool, ToolMode
from candelabra.errors import RequestError


class ResponsesBody(ConversationBody, kw_only=True):
    input: str | list[Item] = []
    system: Content = None
    previous_response_id: str | None = None
    store: bool | None = None
    background: bool | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: ToolMode | ResponsesToolChoice | None = None
    include: list[str] | None = None
    top_logprobs: Alternatives | None = None
    metadata: Json | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.background and (self.stream or self.store is False):
            raise RequestError("a `background` response is stored, and is not streamed", "background")
        self.tools = [*(self.tools or ()), *tools_in(self.items())]

    def options(self) -> Options:
        # The other values name something that is always sent, or the results of a vendor's tools.
        wanted = "message.output_text.logprobs" in (self.include or ()) or self.top_logprobs
        return replace(super().options(), logprobs=(self.top_logprobs or 0) if wanted else None)

    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def conversation(self, items: list[Item], tools: list[Tool]) -> Conversation:
        """This also takes over the settings that the items change, so call it before `options`."""
        if items and items[-1].type == "compaction_trigger":
            message = "`compaction_trigger` is not supported: ask for a summary in an ordinary message"
            raise RequestError(message, "input", "unsupported_parameter")
        messages: list[Message] = []
        for item in items:
            item.add_to(messages)
            self._take_settings(item)
        system = joined(self.system)
        if not (messages or system or self.instructions):
            raise RequestError("`input` is empty", "input")
        if missing := {tool.name for tool, _ in flatten(tools_in(items))} - {tool.name for tool in tools}:
            message = f"a stored item added the tool {min(missing)!r}: send it in `tools` as well"
            raise RequestError(message, "tools")
        return self.assemble(
            system, messages, still_offered(tools, items), tool_choice(self.tool_choice or "auto")
        )

    def _take_settings(self, item: Item) -> None:
        if item.reasoning and item.reasoning.effort:
            self.reasoning_effort = item.reasoning.effort
            # The request's other efforts may be `none`, which would win.
            self.reasoning = replace(as_config(self.reasoning), effort=None)
            self.think = as_config(self.think).enabled
        if item.text and item.text.format:
            self.text = TextConfig(item.text.format, self.text.verbosity if self.text else None)


def tools_in(items: list[Item]) -> list[ResponsesTool]:
    return [tool for item in items for tool in item.added_tools()]


def still_offered(tools: list[Tool], items: list[Item]) -> list[Tool]:
    offered = known = {tool.name for tool in tools}
    for item in items:
        if isinstance(item.tools, ToolUpdate):
            offered = item.tools.apply(offered, known)
        elif item.tools:
            offered = offered | {tool.name for tool, _ in flatten(item.added_tools())}
    return [tool for tool in tools if tool.name in offered]
