"""The turns and blocks of a Messages request, and their translation for the template."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from candelabra.api.anthropic.tool_changes import ChangedTool
from candelabra.api.common.outline import other_content, outline
from candelabra.api.common.seal import unseal
from candelabra.api.common.table import names
from candelabra.api.http.transport import Json
from candelabra.api.prompt.conversation import (
    Effort,
    Message,
    add_note,
    add_to_reply,
    file_text,
    image_text,
    is_reminder,
    message_of,
    paragraphs,
    past_call,
    refusal,
    tool_change,
    tool_result,
    unsupported,
    untrusted,
)

CALLS = names("tool_use server_tool_use mcp_tool_use")
THOUGHTS = names("thinking redacted_thinking")
TOOL_CHANGES = names("tool_addition tool_removal")
CONTENTS = names("text image document search_result container_upload tool_reference compaction")
# `fallback` marks where Anthropic went over to another model, and is not shown there either.
BLOCK_TYPES = CALLS | THOUGHTS | TOOL_CHANGES | CONTENTS | names("tool_result mcp_tool_result fallback")


def reads_block(fields: Json) -> bool:
    return (fields.get("type") or "") in BLOCK_TYPES


class BlockSource(Struct):
    """Where an image or a document block has its content."""

    type: str
    data: str | None = None
    media_type: str | None = None
    url: str | None = None
    content: "str | list[ContentBlock] | None" = None

    def as_url(self) -> str | None:
        if self.type == "base64" and self.data is not None:
            return f"data:{self.media_type or ''};base64,{self.data}"
        return self.url


class Transformations(Struct):
    oversized_image: str = "downsize"


class ContentBlock(Struct):
    """The fields of every type of block that is read."""

    type: str
    text: str = ""
    thinking: str = ""
    signature: str | None = None
    id: str = ""
    name: str = ""
    toolset_name: str | None = None
    server_name: str | None = None
    input: Any = None
    tool_use_id: str = ""
    content: "str | list[ContentBlock] | None" = None
    is_error: bool | None = None
    status: str | None = None
    tool_name: str = ""
    source: str | BlockSource | None = None
    title: str | None = None
    context: str | None = None
    citations: Any = None  # a document's request for some; in a text, those of an earlier reply
    transformations: Transformations | None = None
    tool: ChangedTool | None = None
    tool_changes: "list[ContentBlock] | None" = None
    as_sent: Json | None = None  # a block of any other type

    @property
    def is_result(self) -> bool:
        """Of the client's tool, or of one of Anthropic's, such as a `web_search_tool_result`."""
        return self.type.endswith("tool_result")

    def as_text(self) -> str:
        """The SDK's types allow any block in either side's turn, so each has a text."""
        if self.is_result:
            return self._result_text()
        if self.as_sent is not None:
            return other_content(self.as_sent)
        if self.type in CALLS:
            return outline({self.type: self._function_name(), "input": self.input})
        if self.type in THOUGHTS:
            return self.thinking or unseal(self.signature or "")
        if self.type in TOOL_CHANGES:
            return self.tool.as_text(self.type == "tool_addition") if self.tool else ""
        match self.type:
            case "image":
                return self._image_text()
            case "document" | "search_result":
                return untrusted(self._document_text())
            case "container_upload":
                return unsupported("`container_upload` is not supported: send the file as a `document`")
            case "tool_reference":
                return tool_change(self.tool_name, is_available=True)
            case "compaction" if self.content:  # one that failed has none
                return paragraphs("A summary of the conversation up to here:", joined(self.content))
        return self.text

    def as_call(self) -> Json:
        return past_call(self.id, self._function_name(), self.input)

    def as_result(self) -> Message:
        call_id = self.as_sent.get("tool_use_id") if self.as_sent else self.tool_use_id
        return tool_result(str(call_id), self._result_text())

    def changed_tools(self) -> Iterator[tuple[ChangedTool, bool]]:
        """Each with whether it was added."""
        for block in self.tool_changes or [self]:
            if block.tool and block.type in TOOL_CHANGES:
                yield block.tool, block.type == "tool_addition"

    def _function_name(self) -> str:
        group = self.toolset_name or self.server_name
        return f"{group}__{self.name}" if group else self.name

    def _result_text(self) -> str:
        text = outline(self.as_sent.get("content", self.as_sent)) if self.as_sent else joined(self.content)
        if self.is_error or self.status == "failed":
            return f"Error: {text}"
        return f"Still running: {text}" if self.status == "running" else text

    def _image_text(self) -> str:
        image = image_text(self.source.as_url() if isinstance(self.source, BlockSource) else None)
        if self.transformations and self.transformations.oversized_image != "downsize":
            return refusal("an image's `transformations.oversized_image` can only be `downsize`") + image
        return image

    def _document_text(self) -> str:
        source, title = self.source, self.title or ""
        if not isinstance(source, BlockSource):  # a search result's is where it was found
            text = paragraphs(title, source or "", joined(self.content))
        elif source.type in ("text", "content"):
            text = paragraphs(title, self.context or "", source.data or "", joined(source.content))
        elif source.type == "base64":
            text = paragraphs(self.context or "", file_text(source.as_url(), title))
        else:
            text = paragraphs(self.context or "", file_text(None, title or source.url))
        if isinstance(self.citations, dict) and self.citations.get("enabled"):
            return text + refusal(f"a {self.type}'s `citations` are not supported")
        return text


def as_blocks(content: str | list[ContentBlock] | None) -> list[ContentBlock]:
    return [ContentBlock("text", content)] if isinstance(content, str) else content or []


def joined(content: str | list[ContentBlock] | None) -> str:
    return paragraphs(*(block.as_text() for block in as_blocks(content)))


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
            add_reply(blocks, messages)
            return
        results = [block.as_result() for block in blocks if block.is_result]
        texts = [block.as_text() for block in blocks if not block.is_result]
        # As a turn of the user's, an agent's reminders would make a template drop the reasoning so far.
        if results and all(map(is_reminder, texts)):
            results[-1]["content"] = paragraphs(results[-1]["content"], *texts)
            messages += results
        elif blocks or not self.output_config:
            messages += [*results, message_of(self.role, texts)]


def add_reply(blocks: list[ContentBlock], messages: list[Message]) -> None:
    """Anthropic runs its own tools inside a turn. The model sees them like any other, in several turns."""
    if not blocks:
        add_to_reply(messages)
    for block in blocks:
        if block.is_result:
            messages.append(block.as_result())
        elif block.type in CALLS:
            add_to_reply(messages, call=block.as_call())
        elif block.type in THOUGHTS:
            add_to_reply(messages, reasoning=block.as_text())
        elif block.as_sent is None and block.type != "compaction":
            add_to_reply(messages, text=block.as_text())
        elif text := block.as_text():  # the model did not write it, and must not learn to
            add_note(messages, text)


def for_template(turns: list[Turn]) -> list[Message]:
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    messages: list[Message] = []
    for index, turn in enumerate(turns):
        if not (turn.role == "system" and turn.clear_at == "next_user_message" and index < last_user):
            turn.add_to(messages)
    return messages
