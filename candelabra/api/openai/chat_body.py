"""The body of a chat request, and its translation into a conversation."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from candelabra.api.common.conversation_body import ConversationBody
from candelabra.api.http.transport import Json
from candelabra.api.jobs import Options
from candelabra.api.openai.body import Alternatives, Choices, StreamOptions
from candelabra.api.openai.chat_messages import ChatMessage, ContentPart, for_template, joined
from candelabra.api.prompt.conversation import Conversation
from candelabra.api.tools import Tool, ToolChoice, ToolMode, note_hosted_tools
from candelabra.errors import RequestError


class Function(Struct):
    name: str
    description: object = None
    parameters: Json | None = None
    strict: bool | None = None


class ChatTool(Struct):
    function: Json  # kept as it came, as a template shows its keys in their order
    type: Literal["function"] = "function"

    def tool(self) -> Tool:
        try:
            function = msgspec.convert(self.function, Function)
        except msgspec.ValidationError as error:
            raise RequestError(f"a tool's `function` is not valid: {error}", "tools") from None
        spec = {"type": self.type, "function": self.function}
        parameters = function.parameters or {"properties": {}}
        return Tool(function.name, parameters, bool(function.strict), spec, eager=True)


class FunctionName(Struct):
    name: str


class AllowedTool(Struct):
    function: FunctionName


class Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[AllowedTool]


class ChatToolChoice(Struct):
    type: Literal["function", "allowed_tools"]
    function: FunctionName | None = None
    allowed_tools: Allowed | None = None

    def choice(self) -> ToolChoice:
        if self.type == "function" and self.function:
            return ToolChoice("required", (self.function.name,), parallel=False)
        if self.type == "allowed_tools" and (allowed := self.allowed_tools):
            return ToolChoice(allowed.mode, tuple(tool.function.name for tool in allowed.tools))
        raise RequestError(
            f"`tool_choice` of type `{self.type}` needs the field `{self.type}`", "tool_choice"
        )


ChatMessages = Annotated[list[ChatMessage], Meta(min_length=1)]


class ChatFields(ConversationBody, kw_only=True):
    """All of a chat request but `messages`, which a batch has in another shape."""

    system: str | list[ContentPart] | None = None
    n: Choices | None = None
    n_cmpl: Choices | None = None  # llama.cpp's names for `n` and `top_logprobs`
    n_probs: Alternatives | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    echo: bool | None = None
    return_token_ids: bool | None = None
    return_progress: bool | None = None
    stream_options: StreamOptions | None = None
    tools: list[ChatTool] | None = None
    tool_choice: ToolMode | ChatToolChoice | None = None
    web_search_options: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return replace(super().options(), n=self.n_cmpl or self.n or 1, logprobs=self.n_probs or logprobs)

    def conversation(self, messages: list[ChatMessage]) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            message = "`continue_final_message` and `add_generation_prompt` exclude each other"
            raise RequestError(message, "continue_final_message")
        if self.web_search_options is not None:
            note_hosted_tools(frozenset({"web_search_options"}))
        choice = self.tool_choice or "auto"
        ending: Literal["reply", "none"] = "none" if self.add_generation_prompt is False else "reply"
        return self.assemble(
            joined(self.system, "system"),
            for_template(messages),
            [tool.tool() for tool in self.tools or ()],
            ToolChoice(choice) if isinstance(choice, str) else choice.choice(),
            "continue" if self.continue_final_message else ending,
        )

    def echoed(self, messages: list[ChatMessage]) -> str:
        """As in vLLM, `echo` repeats the last message only if it is the assistant's."""
        last = messages[-1]
        if not self.echo or last.role != "assistant":
            return ""
        if isinstance(last.content, list):
            return joined([part for part in last.content if part.text], "messages")
        return last.content or ""


class ChatBody(ChatFields, kw_only=True):
    messages: ChatMessages

    def histories(self) -> list[list[ChatMessage]]:
        return [self.messages]


class ChatBatchBody(ChatFields, kw_only=True):
    messages: Annotated[list[ChatMessages], Meta(min_length=1)]

    def histories(self) -> list[list[ChatMessage]]:
        return self.messages
