"""The body of a Responses request, and its translation into a conversation."""

import base64
from typing import Any, Literal

from msgspec import Struct

from candelabra.api.conversation import (
    Conversation,
    Effort,
    Message,
    Thinking,
    add_to_reply,
    past_call,
    refuse_content,
)
from candelabra.api.jobs import Options
from candelabra.api.openai.body import Format
from candelabra.api.openai.chat_body import Part, joined
from candelabra.api.responses.tools import INPUT, ResponsesTool, ResponsesToolChoice, flat_name, tool_choice
from candelabra.api.sampling import Budget, MaxTokens, SamplingOptions
from candelabra.api.tools import Tool, ToolMode
from candelabra.api.transport import Json
from candelabra.errors import RequestError

UNSUPPORTED: dict[str, tuple[Any, ...]] = {"conversation": (), "prompt": (), "top_logprobs": (0,)}
SEAL = "candelabra:"


def seal(reasoning: str) -> str:
    """For `encrypted_content`, which is all that some clients send back. Nothing in it is secret."""
    return SEAL + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    """Nothing, for reasoning that another server sealed."""
    try:
        return base64.b64decode(sealed[len(SEAL) :]).decode() if sealed.startswith(SEAL) else ""
    except ValueError:
        return ""


class Item(Struct, omit_defaults=True):
    """The fields of every type of item that is read."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | list[Part] | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or (self.type is None and self.role is None and bool(self.id))

    def add_to(self, messages: list[Message]) -> None:
        call_id, kind = self.call_id or "", self.type or "message"
        if kind == "message" and self.role is None:
            raise RequestError("a message needs a `role`", "input")
        if kind == "message" and self.role == "assistant":
            add_to_reply(messages, text=text_of(self.content))
        elif kind == "message":
            messages.append(
                {"role": "user" if self.role == "user" else "system", "content": text_of(self.content)}
            )
        elif kind == "reasoning":
            text = text_of(self.content) or unseal(self.encrypted_content or "") or text_of(self.summary)
            add_to_reply(messages, reasoning=text)
        elif kind in ("function_call", "custom_tool_call"):
            arguments = (self.arguments or "") if kind == "function_call" else {INPUT: self.input or ""}
            add_to_reply(
                messages, call=past_call(call_id, flat_name(self.name or "", self.namespace), arguments)
            )
        elif kind in ("function_call_output", "custom_tool_call_output"):
            messages.append({"role": "tool", "content": text_of(self.output), "tool_call_id": call_id})
        elif kind != "web_search_call":  # a vendor's note that it searched; the findings are in its message
            refuse_content(kind, "input")


def text_of(content: str | list[Part] | None) -> str:
    return joined(content, "\n\n", "input")


class ReasoningConfig(Struct):
    effort: Effort | None = None


class TextConfig(Struct):
    format: Format | None = None


class ResponsesBody(SamplingOptions, kw_only=True):
    input: str | list[Item] = []
    model: str | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    background: bool | None = None
    stream: bool | None = None
    max_output_tokens: MaxTokens | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: ToolMode | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningConfig | None = None
    text: TextConfig | None = None
    metadata: Json | None = None
    seed: int | None = None
    thinking_token_budget: Budget | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.background and (self.stream or self.store is False):
            raise RequestError("a `background` response is stored, and is not streamed", "background")

    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def options(self) -> Options:
        shape = self.text.format.shape("text") if self.text and self.text.format else None
        return Options(sampling=self, max_tokens=self.max_output_tokens, seed=self.seed, shape=shape)

    def conversation(self, items: list[Item], tools: list[Tool]) -> Conversation:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in items:
            item.add_to(messages)
        if not messages:
            raise RequestError("`input` is empty", "input")
        effort = self.reasoning.effort if self.reasoning else None
        return Conversation(
            messages=messages,
            tools=tools,
            tool_choice=tool_choice(self.tool_choice or "auto", self.parallel_tool_calls is not False),
            thinking=Thinking.with_effort(effort, self.thinking_token_budget),
            variables=self.chat_template_kwargs or {},
        )
