"""The body of a Messages request, and its translation into a conversation."""

import re
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from candelabra.api.anthropic.blocks import ContentBlock, Turn, as_blocks, for_template
from candelabra.api.anthropic.tool_changes import apply_changes
from candelabra.api.anthropic.tools import MessagesTool, MessagesToolChoice, functions
from candelabra.api.common.conversation_body import ConversationBody
from candelabra.api.options import Options
from candelabra.api.prompt.conversation import Conversation, paragraphs
from candelabra.errors import RequestError

# Claude Code starts its system prompt with a line that keeps changing, which would spoil the cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class MessagesBody(ConversationBody, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: str | list[ContentBlock] | None = None
    tools: list[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None

    def options(self) -> Options:
        # Omitted thinking still goes out, sealed in its signature, so that the next request brings it back.
        options = super().options()
        return replace(options, show_reasoning=options.show_reasoning or self.omits_thinking)

    def conversation(self, eager_calls: bool = False) -> Conversation:
        system = paragraphs(*(BILLING_LINE.sub("", block.as_text()) for block in as_blocks(self.system)))
        if not (messages := for_template(self.messages)):
            raise RequestError("`messages` has no content", "messages")
        begun = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        if begun and not messages[-1]["content"] and (system or len(messages) > 1):
            messages, begun = messages[:-1], False
        blocks = (block for turn in self.messages for block in as_blocks(turn.content))
        changes = [change for block in blocks for change in block.changed_tools()]
        tools = apply_changes(functions(self.tools or [], eager_calls), changes, eager_calls)
        choice = (self.tool_choice or MessagesToolChoice()).choice()
        conversation = self.assemble(system, messages, tools, choice, "continue" if begun else "reply")
        efforts = (turn.output_config.effort for turn in reversed(self.messages) if turn.output_config)
        effort = next(filter(None, efforts), conversation.thinking.effort)
        # In Anthropic's API a model thinks only when asked to, so callers read `content[0].text`.
        thinking = replace(conversation.thinking, effort=effort, enabled_by_default=False)
        return replace(conversation, thinking=thinking)
