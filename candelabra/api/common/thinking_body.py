"""The fields that say whether and how long to think, under every name that some server gives them."""

from typing import Literal, cast

from msgspec import Struct
from msgspec.structs import replace

from candelabra.api.common.basic_options import Unlimited
from candelabra.api.common.body import CommonBody, least
from candelabra.api.options import Options
from candelabra.api.prompt.conversation import Effort, Thinking

# Beside OpenAI's efforts: LM Studio's `on` and `off`, Ollama's `ultra`, and a blank for nothing.
EffortWord = Literal[Effort, "on", "off", "ultra", ""]
EFFORT_OF: dict[str, Effort | None] = {"on": None, "off": "none", "ultra": "max"}

# With Anthropic's `between_tools`, a model only writes notes on its progress. Any other type means on.
TYPES_FOR_OFF = "disabled", "between_tools"


class ThinkingConfig(Struct):
    """Anthropic's object, of which DeepSeek takes the `type`."""

    type: str | None = None
    budget_tokens: Unlimited | None = None
    display: str | None = None


class ReasoningConfig(Struct):
    effort: EffortWord | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    enabled: bool | None = None  # these three are OpenRouter's
    max_tokens: Unlimited | None = None
    exclude: bool | None = None


class ThinkingBody(CommonBody, kw_only=True):
    enable_thinking: bool | None = None
    think: bool | EffortWord | None = None
    thinking: bool | ThinkingConfig | None = None
    reasoning: bool | EffortWord | ReasoningConfig | None = None
    reasoning_effort: EffortWord | None = None
    thinking_budget: Unlimited | None = None
    thinking_token_budget: Unlimited | None = None
    thinking_budget_tokens: Unlimited | None = None
    reasoning_budget_tokens: Unlimited | None = None
    include_reasoning: bool | None = None

    @property
    def omits_thinking(self) -> bool:
        return self._thinking_config().display == "omitted"

    def options(self) -> Options:
        hidden = self.include_reasoning is False or self._reasoning_config().exclude or self.omits_thinking
        return replace(super().options(), show_reasoning=not hidden)

    def _thinking(self, other_effort: Effort | None) -> Thinking:
        """Any field that turns thinking off wins over those that turn it on.

        `other_effort` is Anthropic's, which is not a switch as well.
        """
        thinking, reasoning, think = self._thinking_config(), self._reasoning_config(), as_config(self.think)
        words = [word for word in (self.reasoning_effort, reasoning.effort, think.effort) if word]
        efforts = [EFFORT_OF.get(word, cast(Effort, word)) for word in words]
        # A budget inside one of the objects asks for thinking. One at the top level only bounds it.
        own_budget = least(thinking.budget_tokens, reasoning.max_tokens)
        switches = {
            self.enable_thinking,
            think.enabled,
            reasoning.enabled,
            None if thinking.type is None else thinking.type not in TYPES_FOR_OFF,
            True if own_budget else None,
            *(effort != "none" for effort in efforts),
        } - {None}
        budgets = self.thinking_token_budget, self.thinking_budget_tokens, self.reasoning_budget_tokens
        return Thinking(
            all(switches) if switches else None,
            next(filter(None, efforts), other_effort),
            least(*budgets, self.thinking_budget, own_budget),
        )

    def _thinking_config(self) -> ThinkingConfig:
        if isinstance(self.thinking, bool):
            return ThinkingConfig("enabled" if self.thinking else "disabled")
        return self.thinking or ThinkingConfig()

    def _reasoning_config(self) -> ReasoningConfig:
        return as_config(self.reasoning)


def as_config(given: bool | EffortWord | ReasoningConfig | None) -> ReasoningConfig:
    if isinstance(given, bool):
        return ReasoningConfig(enabled=given)
    return given if isinstance(given, ReasoningConfig) else ReasoningConfig(effort=given)
