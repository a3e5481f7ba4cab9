"""The body of a chat request, and its translation into a conversation."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from candelabra.api.conversation import (
    Conversation,
    Effort,
    Message,
    Thinking,
    image_text,
    join_parts,
    past_call,
    refuse_content,
)
from candelabra.api.jobs import Options
from candelabra.api.openai.body import Alternatives, Body
from candelabra.api.sampling import Budget, MaxTokens
from candelabra.api.tools import Tool, ToolChoice, ToolMode
from candelabra.api.transport import Json
from candelabra.errors import RequestError


class ImageUrl(Struct):
    url: str


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None

    def as_text(self, param: str) -> str:
        if self.type == "refusal":
            return self.refusal or ""
        if self.type in ("image_url", "input_image"):
            return image_text(getattr(self.image_url, "url", self.image_url), param)
        if self.type not in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
            refuse_content(self.type, param)
        if self.text is None:
            raise RequestError("a text part needs its `text`", param)
        return self.text


def joined(content: str | list[Part] | None, between: str, param: str) -> str:
    if isinstance(content, str):
        return content
    return join_parts(between, (part.as_text(param) for part in content or ()))


class FunctionCall(Struct):
    name: str
    arguments: str | Json | None = None


class ToolCall(Struct):
    function: FunctionCall
    id: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Message:
        calls = [
            past_call(c.id or "", c.function.name, c.function.arguments or "") for c in self.tool_calls or ()
        ]
        message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": joined(self.content, "", "messages"),
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": calls if calls and self.role == "assistant" else None,
            "tool_call_id": self.tool_call_id,
        }
        return {key: value for key, value in message.items() if value is not None}


class ChatTool(Struct):
    function: Json  # kept as it came, as a template shows its keys in their order
    type: Literal["function"] = "function"

    def tool(self) -> Tool:
        name, parameters = self.function.get("name"), self.function.get("parameters")
        if not isinstance(name, str) or not isinstance(parameters, dict | None):
            raise RequestError("a function needs a `name`, and its `parameters` must be an object", "tools")
        spec = {"type": self.type, "function": self.function}
        return Tool(name, parameters or {"properties": {}}, self.function.get("strict") is True, spec)


class FunctionName(Struct):
    name: str


class NamedChoice(Struct, tag="function"):
    function: FunctionName


class Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedChoice]


class AllowedChoice(Struct, tag="allowed_tools"):
    allowed_tools: Allowed


ChatMessages = Annotated[list[ChatMessage], Meta(min_length=1)]


class ChatFields(Body, kw_only=True):
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: list[ChatTool] | None = None
    tool_choice: ToolMode | NamedChoice | AllowedChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    thinking_token_budget: Budget | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def chat_options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return self.options(self.max_completion_tokens or self.max_tokens, logprobs)

    def conversation(self, messages: list[ChatMessage]) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            message = "`continue_final_message` and `add_generation_prompt` exclude each other"
            raise RequestError(message, "continue_final_message")
        ending: Literal["reply", "none"] = "none" if self.add_generation_prompt is False else "reply"
        return Conversation(
            messages=[message.for_template() for message in messages],
            tools=[tool.tool() for tool in self.tools or ()],
            tool_choice=self._tool_choice(),
            thinking=Thinking.with_effort(self.reasoning_effort, self.thinking_token_budget),
            variables=self.chat_template_kwargs or {},
            ending="continue" if self.continue_final_message else ending,
        )

    def _tool_choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        if isinstance(choice, NamedChoice):
            return ToolChoice("required", (choice.function.name,), parallel=False)
        if isinstance(choice, AllowedChoice):
            names = tuple(tool.function.name for tool in choice.allowed_tools.tools)
            return ToolChoice(choice.allowed_tools.mode, names, parallel)
        return ToolChoice(choice, None, parallel)


class ChatBody(ChatFields, kw_only=True):
    messages: ChatMessages


class ChatBatchBody(ChatFields, kw_only=True):
    messages: Annotated[list[ChatMessages], Meta(min_length=1)]
