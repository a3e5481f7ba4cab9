"""The messages of a chat request, and their translation for the template."""

from typing import Any, Literal

from msgspec import Struct

from candelabra.api.http.transport import Json
from candelabra.api.openai.parts import THOUGHTS, Content, ContentPart, as_parts, texts_of, words_of
from candelabra.api.prompt.conversation import Message, message_of, paragraphs, past_call, unsupported
from candelabra.api.tools import INPUT
from candelabra.api.workers.pausable import yield_point
from candelabra.errors import RequestError


class FunctionCall(Struct):
    name: str
    arguments: Any = None  # JSON in a string, but some clients send the value itself


class CustomCall(Struct):
    name: str
    input: str = ""


class ToolCall(Struct):
    function: FunctionCall | None = None
    id: str | None = None
    custom: CustomCall | None = None

    def for_template(self) -> Json:
        if self.custom:
            return past_call(self.id or "", self.custom.name, {INPUT: self.custom.input})
        if self.function is None:
            raise RequestError("a tool call needs its `function`", "messages")
        return past_call(self.id or "", self.function.name, self.function.arguments)


class ReasoningDetail(Struct):
    """OpenRouter's form of reasoning, which Cline sends back to any server."""

    text: str | None = None
    summary: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = None
    images: list[str | ContentPart] | None = None  # Ollama's are strings, and OpenRouter's parts
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[ReasoningDetail] | None = None
    audio: Json | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None  # with the role `function`, the form before `tool_calls`

    def for_template(self, name_assistants: bool) -> Message:
        yield_point()
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        calls = [*(self.tool_calls or ()), *([ToolCall(self.function_call)] if self.function_call else ())]
        if calls and role != "assistant":
            raise RequestError("only an assistant's message can have `tool_calls`", "messages")
        message = message_of(role, self._texts())
        content, name = message["content"], self.name
        # Few templates show a name, so it goes into the text. A result's name only repeats its call's.
        if name and content and role != "tool" and (role != "assistant" or name_assistants):
            content, name = f"{name}: {content}", None
        message |= {
            "content": content,
            "name": name,
            "reasoning_content": self._reasoning() or self.reasoning,  # which may be empty, and not None
            "tool_calls": [call.for_template() for call in calls] or None,
            "tool_call_id": self.tool_call_id,
        }
        return {key: value for key, value in message.items() if value is not None}

    def _texts(self) -> list[str]:
        images = [
            ContentPart("image_base64", image_base64=image) if isinstance(image, str) else image
            for image in self.images or ()
        ]
        parts = [part for part in as_parts(self.content) if not self._is_thought(part)]
        audio = "" if self.audio is None else unsupported("a message's `audio` is not supported")
        return [*texts_of([*images, *parts]), self.refusal or "", audio]

    def _reasoning(self) -> str:
        """Clients that know several forms send the same reasoning in each."""
        parts = words_of([part for part in as_parts(self.content) if self._is_thought(part)])
        details = (detail.text or detail.summary or "" for detail in self.reasoning_details or ())
        return self.reasoning_content or self.reasoning or parts or paragraphs(*details)

    def _is_thought(self, part: ContentPart) -> bool:
        return self.role == "assistant" and part.type in THOUGHTS


def for_template(messages: list[ChatMessage]) -> list[Message]:
    """A lone assistant's name is the model's own, and showing it would teach the model to write it."""
    assistants = {message.name for message in messages if message.role == "assistant" and message.name}
    return [message.for_template(name_assistants=len(assistants) > 1) for message in messages]
