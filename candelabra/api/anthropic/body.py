"""The body of a Messages request, and its translation into a conversation."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from candelabra.api.conversation import (
    Conversation,
    Effort,
    Message,
    Thinking,
    add_to_reply,
    image_text,
    past_call,
    refuse_content,
)
from candelabra.api.history import paragraphs
from candelabra.api.jobs import Options
from candelabra.api.openai.body import Format
from candelabra.api.sampling import Budget, MaxTokens, SamplingOptions
from candelabra.api.stops import stop_strings
from candelabra.api.tools import Tool, ToolChoice, function_tool, note_hosted_tools
from candelabra.api.transport import Json, parse
from candelabra.errors import RequestError

# Claude Code starts its system prompt with a line that keeps changing, which would spoil the cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
REMINDER = "<system-reminder>"


class Block(Struct):
    """The fields of every type of block that is read."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: "str | list[Block] | None" = None
    is_error: bool | None = None
    tool_name: str = ""
    source: Any = None

    def as_text(self, param: str) -> str:
        if self.type == "tool_reference":
            return f"The tool {self.tool_name} is available."
        if self.type == "document" and isinstance(self.source, dict) and self.source.get("type") == "text":
            return str(self.source.get("data", ""))
        if self.type == "image":
            return image_text(image_url(self.source), param)
        return self.text if self.type == "text" else refuse_content(self.type, param)


def image_url(source: Any) -> object:
    match source:
        case {"type": "base64", "data": str(data)}:
            return f"data:{source.get('media_type') or ''};base64,{data}"
        case {"type": "url", "url": url}:
            return url
    return None


def as_blocks(content: str | list[Block] | None) -> list[Block]:
    return [Block("text", content)] if isinstance(content, str) else content or []


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] | None = None

    def add_to(self, messages: list[Message]) -> None:
        blocks = as_blocks(self.content)
        if self.role == "assistant":
            add_to_reply(messages)
            for block in blocks:
                if block.type == "tool_use":
                    add_to_reply(messages, call=past_call(block.id, block.name, block.input))
                elif block.type in ("thinking", "redacted_thinking"):
                    add_to_reply(messages, reasoning=block.thinking)
                else:
                    add_to_reply(messages, text=block.as_text("messages"))
            return
        results = [result_message(block) for block in blocks if block.type == "tool_result"]
        texts = [block.as_text("messages") for block in blocks if block.type != "tool_result"]
        # As a turn of the user's, an agent's reminders would make a template drop the reasoning so far.
        if results and all(text.lstrip().startswith(REMINDER) for text in texts):
            results[-1]["content"] = paragraphs(results[-1]["content"], *texts)
            messages += results
        else:
            messages += [*results, {"role": self.role, "content": paragraphs(*texts)}]


def result_message(block: Block) -> Message:
    text = paragraphs(*(part.as_text("messages") for part in as_blocks(block.content)))
    return {
        "role": "tool",
        "content": f"Error: {text}" if block.is_error else text,
        "tool_call_id": block.tool_use_id,
    }


class MessagesTool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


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


class ThinkingConfig(Struct):
    type: str
    budget_tokens: Budget | None = None


class OutputConfig(Struct):
    effort: Effort | None = None
    format: Format | None = None


class MessagesBody(SamplingOptions, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1)]
    model: str | None = None
    system: str | list[Block] | None = None
    max_tokens: MaxTokens | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    tools: list[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # its name while in beta
    seed: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @staticmethod
    def read(fields: Json) -> "MessagesBody":
        return parse(fields, MessagesBody, {"mcp_servers": ([],)})

    def options(self) -> Options:
        form = (self.output_config and self.output_config.format) or self.output_format
        return Options(
            sampling=self,
            max_tokens=self.max_tokens,
            seed=self.seed,
            stop_strings=stop_strings(self.stop_sequences, "stop_sequences"),
            shape=form.shape("output_config", always_strict=True) if form else None,
        )

    def conversation(self) -> Conversation:
        system = paragraphs(
            *(BILLING_LINE.sub("", block.as_text("system")) for block in as_blocks(self.system))
        )
        messages = [{"role": "system", "content": system}] if system else []
        for turn in self.messages:
            turn.add_to(messages)
        begun = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        if begun and not messages[-1]["content"] and len(messages) > 1:
            messages, begun = messages[:-1], False
        return Conversation(
            messages=messages,
            tools=self._tools(),
            tool_choice=(self.tool_choice or MessagesToolChoice()).choice(),
            thinking=Thinking(
                self.thinking.type != "disabled" if self.thinking else None,
                self.output_config.effort if self.output_config else None,
                self.thinking.budget_tokens if self.thinking else None,
            ),
            variables=self.chat_template_kwargs or {},
            ending="continue" if begun else "reply",
        )

    def _tools(self) -> list[Tool]:
        own = [tool for tool in self.tools or () if tool.type in (None, "custom")]
        if any(tool.input_schema is None for tool in own):
            raise RequestError("a tool needs an `input_schema`", "tools")
        note_hosted_tools(frozenset(tool.type for tool in self.tools or () if tool.type) - {"custom"})
        return [function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in own]
