"""The fields that go with a conversation, in chat, Responses and Messages alike."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from candelabra.api.common.body import CommonBody, Unlimited, least
from candelabra.api.common.schema_note import schema_note
from candelabra.api.common.structured_output import ResponseFormat, only_shape
from candelabra.api.jobs import Options
from candelabra.api.prompt.conversation import (
    Conversation,
    Effort,
    Message,
    Thinking,
    paragraphs,
    split_system,
)
from candelabra.api.reply.grammar_builder import Shape
from candelabra.api.reply.sampling import Budget
from candelabra.api.tools import Tool, ToolChoice

Verbosity = Literal["low", "medium", "high"]
VERBOSITY_NOTES = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


class ThinkingConfig(Struct):
    type: str | None = None
    budget_tokens: Budget | None = None
    display: str | None = None


class ReasoningConfig(Struct):
    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    enabled: bool | None = None  # these three are OpenRouter's
    max_tokens: Budget | None = None
    exclude: bool | None = None


class TextConfig(Struct):
    format: ResponseFormat | None = None
    verbosity: Verbosity | None = None


class OutputConfig(Struct):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class ConversationBody(CommonBody, kw_only=True):
    """Adds the fields for reasoning, tools and the template, under every name that some client uses."""

    instructions: str | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    enable_thinking: bool | None = None
    thinking: bool | ThinkingConfig | None = None
    reasoning: bool | ReasoningConfig | None = None
    reasoning_effort: Effort | None = None
    thinking_token_budget: Budget | None = None
    thinking_budget_tokens: Unlimited | None = None
    reasoning_budget_tokens: Unlimited | None = None
    include_reasoning: bool | None = None
    verbosity: Verbosity | None = None
    text: TextConfig | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None  # the name of `output_config.format` while it was in beta

    @property
    def omits_thinking(self) -> bool:
        return self._thinking_config().display == "omitted"

    def shapes(self) -> list[Shape]:
        anthropic = (self.output_config and self.output_config.format) or ResponseFormat()
        return [
            *super().shapes(),
            *((self.text and self.text.format) or ResponseFormat()).shapes("text"),
            *anthropic.shapes("output_config", always_strict=True),
            *(self.output_format or ResponseFormat()).shapes("output_format", always_strict=True),
        ]

    def options(self) -> Options:
        hidden = self.include_reasoning is False or self._reasoning_config().exclude or self.omits_thinking
        return replace(super().options(), show_reasoning=not hidden)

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
            thinking=self._thinking(),
            variables=variables | (self.chat_template_kwargs or {}),
            ending=ending,
        )

    def _notes(self) -> str:
        """A vendor's models are trained on these fields. Any other has to be told in words."""
        text, output = self.text or TextConfig(), self.output_config or OutputConfig()
        formats = self.response_format, text.format, output.format, self.output_format
        notes = dict.fromkeys(form.note() for form in formats if form)
        return paragraphs(VERBOSITY_NOTES.get(self.verbosity or text.verbosity or "", ""), *notes)

    def _thinking(self) -> Thinking:
        """Any field that turns thinking off wins over those that turn it on."""
        thinking, reasoning = self._thinking_config(), self._reasoning_config()
        effort = self.reasoning_effort or reasoning.effort
        switches = {
            self.enable_thinking,
            reasoning.enabled,
            None if thinking.type is None else thinking.type != "disabled",
            None if effort is None else effort != "none",
        } - {None}
        budgets = self.thinking_token_budget, self.thinking_budget_tokens, self.reasoning_budget_tokens
        return Thinking(
            all(switches) if switches else None,
            effort or (self.output_config or OutputConfig()).effort,  # Anthropic's is not a switch as well
            least(*budgets, thinking.budget_tokens, reasoning.max_tokens),
        )

    def _thinking_config(self) -> ThinkingConfig:
        if isinstance(self.thinking, bool):
            return ThinkingConfig("enabled" if self.thinking else "disabled")
        return self.thinking or ThinkingConfig()

    def _reasoning_config(self) -> ReasoningConfig:
        if isinstance(self.reasoning, bool):
            return ReasoningConfig(enabled=self.reasoning)
        return self.reasoning or ReasoningConfig()


def as_system(text: str) -> list[Message]:
    return [{"role": "system", "content": text}] if text else []
