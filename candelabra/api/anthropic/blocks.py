"""The turns and blocks of a Messages request, and their translation for the template."""

from typing import Any, Literal

from msgspec import Struct

from candelabra.api.common.seal import unseal
from candelabra.api.common.table import refuse
from candelabra.api.http.transport import Json
from candelabra.api.prompt.conversation import (
    Effort,
    Message,
    add_to_reply,
    image_text,
    paragraphs,
    past_call,
    refuse_content,
)

REMINDER = "<system-reminder>"


class BlockSource(Struct):
    """Where an image or a document block has its content."""

    type: str
    data: str | None = None
    media_type: str | None = None
    url: str | None = None
    content: "str | list[ContentBlock] | None" = None

    def image_url(self) -> str | None:
        if self.type == "base64" and self.data is not None:
            return f"data:{self.media_type or ''};base64,{self.data}"
        return self.url


class ContentBlock(Struct):
    """The fields of every type of block that is read."""

    type: str
    text: str = ""
    thinking: str = ""
    signature: str | None = None
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: "str | list[ContentBlock] | None" = None
    is_error: bool | None = None
    status: str | None = None
    tool_name: str = ""
    source: str | BlockSource | None = None
    title: str | None = None
    context: str | None = None
    citations: Any = None  # a document's request for some; in a text, those of an earlier reply

    def as_text(self, param: str) -> str:
        source = self.source if isinstance(self.source, BlockSource) else BlockSource("")
        if self.type == "tool_reference":
            return f"The tool {self.tool_name} is available."
        if self.type == "document" and source.type in ("text", "content"):
            if isinstance(self.citations, dict) and self.citations.get("enabled"):
                refuse(f"{param}[].content[].citations")
            text = paragraphs(source.data or "", *(part.as_text(param) for part in as_blocks(source.content)))
            return paragraphs(self.title or "", self.context or "", text)
        if self.type == "image":
            return image_text(source.image_url(), param)
        return self.text if self.type == "text" else refuse_content(self.type, param)


def as_blocks(content: str | list[ContentBlock] | None) -> list[ContentBlock]:
    return [ContentBlock("text", content)] if isinstance(content, str) else content or []


class TurnConfig(Struct):
    effort: Effort | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None

    def add_to(self, messages: list[Message]) -> None:
        blocks = as_blocks(self.content)
        if self.role == "assistant":
            add_to_reply(messages)
            for block in blocks:
                if block.type == "tool_use":
                    add_to_reply(messages, call=past_call(block.id, block.name, block.input))
                elif block.type in ("thinking", "redacted_thinking"):
                    add_to_reply(messages, reasoning=block.thinking or unseal(block.signature or ""))
                else:
                    add_to_reply(messages, text=block.as_text("messages"))
            return
        results = [result_message(block) for block in blocks if block.type == "tool_result"]
        texts = [block.as_text("messages") for block in blocks if block.type != "tool_result"]
        # As a turn of the user's, an agent's reminders would make a template drop the reasoning so far.
        if results and all(text.lstrip().startswith(REMINDER) for text in texts):
            results[-1]["content"] = paragraphs(results[-1]["content"], *texts)
            messages += results
        elif blocks or not self.output_config:
            messages += [*results, {"role": self.role, "content": paragraphs(*texts)}]


def result_message(block: ContentBlock) -> Message:
    text = paragraphs(*(part.as_text("messages") for part in as_blocks(block.content)))
    if block.is_error or block.status == "failed":
        text = f"Error: {text}"
    elif block.status == "running":
        text = f"Still running: {text}"
    return {"role": "tool", "content": text, "tool_call_id": block.tool_use_id}


def for_template(turns: list[Turn]) -> list[Message]:
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    messages: list[Message] = []
    for index, turn in enumerate(turns):
        if not (turn.role == "system" and turn.clear_at == "next_user_message" and index < last_user):
            turn.add_to(messages)
    return messages
