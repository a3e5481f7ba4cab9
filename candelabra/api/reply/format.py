"""A reply format: how a model marks its reasoning, and how it writes tool calls.

Only this file spells the reasoning tags. The prompt builder, the parser, the grammar and the thinking budget
ask the model's format for them.
"""

from typing import NamedTuple

from msgspec import Struct

from candelabra.api.reply.calls.choose import recognise, syntax_for
from candelabra.api.reply.calls.syntax import CallSyntax
from candelabra.settings import ToolFormat


class ReasoningTags(NamedTuple):
    """The markup before and after a reply's reasoning. Either may be one token or several."""

    open: str
    close: str

    def begin(self) -> str:
        """What a prompt ends with to put the model inside its reasoning."""
        return f"{self.open}\n"

    def write(self, reasoning: str) -> str:
        """Past reasoning as the model wrote it, for a template that leaves it out."""
        return f"{self.begin()}{reasoning}\n{self.close}"

    def skip(self, prompt: str) -> str:
        """A prompt that has opened the reasoning, with that closed again."""
        return f"{prompt.rstrip().removesuffix(self.open)}{self.write('')}\n\n"


THINK_TAGS = ReasoningTags("<think>", "</think>")


class ReplyFormat(Struct, frozen=True):
    """All the markup in a model's replies. The chat template decides it."""

    reasoning: ReasoningTags
    calls: CallSyntax
    native_calls: bool = True  # false if the model does not know `calls`, so that the prompt must teach them


def choose_format(sample: str, tool_format: ToolFormat | None) -> ReplyFormat:
    """`sample` shows how the template writes calls, and `tool_format` is the choice of --tool-call-parser."""
    tool_format = tool_format or recognise(sample)
    calls = syntax_for(tool_format or "hermes", sample)
    return ReplyFormat(THINK_TAGS, calls, native_calls=tool_format is not None)
