"""The fields that go with a conversation, in chat, Responses and Messages alike."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from candelabra.api.common.schema_note import schema_note
from candelabra.api.common.structured_output import ResponseFormat, only_shape
from candelabra.api.common.thinking_body import ThinkingBody
from candelabra.api.options import Options
from candelabra.api.prompt.conversation import Conversation, Effort, Message, paragraphs, split_system
from candelabra.api.reply.grammar_builder import Shape
from candelabra.api.tools import Tool, ToolChoice

Verbosity = Literal["low", "medium", "high"]
VERBOSITY_NOTES = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


class TextConfig(Struct):
    format: ResponseFormat | None = None
    verbosity: Verbosity | None = None


class OutputConfig(Struct):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class ConversationBody(ThinkingBody, kw_only=True):
    """Adds the fields for tools and the template, under every name that some client uses."""

    instructions: str | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, str]] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    truncate: bool | None = None  # Ollama's name for it
    verbosity: Verbosity | None = None
    text: TextConfig | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None  # the name of `output_config.format` while it was in beta

    def shapes(self) -> list[Shape]:
        anthropic = (self.output_config and self.output_config.format) or ResponseFormat()
        return [
            *super().shapes(),
            *((self.text and self.text.format) or ResponseFormat()).shapes("text"),
            *anthropic.shapes("output_config", always_strict=True),
            *(self.output_format or ResponseFormat()).shapes("output_format", always_strict=True),
        ]

    def options(self) -> Options:
        return replace(super().options(), drop_old_turns=self.truncation == "auto" or bool(self.truncate))

    def assemble(
        self,
        system: str,
        messages: list[Message],
        tools: list[Tool],
        choice: ToolChoice,
        ending: Literal["reply", "continue", "none"] = "reply",
    ) -> Conversation:
        """The dialect's own parts, with all that the common fields add to them."""
        leading, turns = split_system(messages)
        before, after = paragraphs(system, self.instructions or ""), self._notes()
        texts = [before, after, *(message["content"] for message in messages)]
        after = paragraphs(after, schema_note(only_shape(self.shapes()), texts))
        context = self._reasoning_config().context
        variables = {} if context in (None, "auto") else {"preserve_thinking": context == "all_turns"}
        return Conversation(
            messages=[*as_system(before), *leading, *as_system(after), *turns],
            tools=tools,
            tool_choice=replace(choice, parallel=choice.parallel and self.parallel_tool_calls is not False),
            thinking=self._thinking((self.output_config or OutputConfig()).effort),
            variables=variables | (self.chat_template_kwargs or {}),
            documents=self.documents or [],
            ending=ending,
        )

    def _notes(self) -> str:
        """A vendor's models are trained on these fields. Any other has to be told in words."""
        text, output = self.text or TextConfig(), self.output_config or OutputConfig()
        formats = self.response_format, text.format, output.format, self.output_format
        notes = dict.fromkeys(form.note() for form in formats if form)
        return paragraphs(VERBOSITY_NOTES.get(self.verbosity or text.verbosity or "", ""), *notes)


def as_system(text: str) -> list[Message]:
    return [{"role": "system", "content": text}] if text else []
