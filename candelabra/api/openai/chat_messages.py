"""The messages of a chat request, and their translation for the template."""

from typing import Literal

from msgspec import Struct

from candelabra.api.http.transport import Json
from candelabra.api.prompt.conversation import Message, image_text, paragraphs, past_call, refuse_content
from candelabra.api.workers.pausable import yield_point
from candelabra.errors import RequestError


class ImageUrl(Struct):
    url: str


class ContentPart(Struct):
    """A part of a message: text or an image."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None
    image_base64: str | None = None  # candle-vllm's

    def as_text(self, param: str) -> str:
        if self.type == "refusal":
            return self.refusal or ""
        if self.type in ("image_url", "input_image"):
            return image_text(getattr(self.image_url, "url", self.image_url), param)
        if self.type == "image_base64":
            return image_text(self.image_base64 and as_url(self.image_base64), param)
        if self.type not in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
            refuse_content(self.type, param)
        if self.text is None:
            raise RequestError("a text part needs its `text`", param)
        return self.text


def as_url(image: str) -> str:
    """An image may be bare base64, which has no colon."""
    return image if ":" in image else f"data:;base64,{image}"


def joined(content: str | list[ContentPart] | None, param: str) -> str:
    if isinstance(content, str):
        return content
    return paragraphs(*(part.as_text(param) for part in content or ()))


class FunctionCall(Struct):
    name: str
    arguments: str | Json | None = None


class ToolCall(Struct):
    function: FunctionCall
    id: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    images: list[str | ContentPart] | None = None  # Ollama's are strings, and OpenRouter's parts
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None  # with the role `function`, the form before `tool_calls`

    def words(self) -> str:
        return paragraphs(joined(self.content, "messages"), self.refusal or "")

    def for_template(self, name_assistants: bool) -> Message:
        yield_point()
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        calls = [*(self.tool_calls or ()), *([ToolCall(self.function_call)] if self.function_call else ())]
        if calls and role != "assistant":
            raise RequestError("only an assistant's message can have `tool_calls`", "messages")
        parts = (
            ContentPart("image_base64", image_base64=image) if isinstance(image, str) else image
            for image in self.images or ()
        )
        content, name = paragraphs(joined(list(parts), "messages"), self.words()), self.name
        # Few templates show a name, so it goes into the text. A result's name only repeats its call's.
        if name and content and role != "tool" and (role != "assistant" or name_assistants):
            content, name = f"{name}: {content}", None
        message = {
            "role": role,
            "content": content,
            "name": name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [past_call(c.id or "", c.function.name, c.function.arguments or "") for c in calls]
            or None,
            "tool_call_id": self.tool_call_id,
        }
        return {key: value for key, value in message.items() if value is not None}


def for_template(messages: list[ChatMessage]) -> list[Message]:
    """A lone assistant's name is the model's own, and showing it would teach the model to write it."""
    assistants = {message.name for message in messages if message.role == "assistant" and message.name}
    return [message.for_template(name_assistants=len(assistants) > 1) for message in messages]
