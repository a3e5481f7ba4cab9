"""Check that a template shows every text of a conversation, reasoning apart.

Searching the prompt for the texts would not do: a template may trim or escape one, and a short one may occur
by chance. So a copy is rendered in which each text stands between two numbers that are its own.
"""

import re
from collections.abc import Callable
from typing import Any

from candelabra.api.http.transport import Json
from candelabra.api.prompt.conversation import Message
from candelabra.api.reply.format import ReasoningTags

# Digits come through any filter unchanged, be it tojson, upper or trim.
PREFIX = "73910462"
LABEL = re.compile(PREFIX + r"(\d{8})")

Render = Callable[[list[Message], list[Json]], str]


def find_lost_text(
    render: Render, messages: list[Message], tools: list[Json], tags: ReasoningTags, last_continues: bool
) -> str | None:
    """A description of the first text that `render` drops or cuts, if there is one."""
    labels = Labels(tags)
    copies = [labels.in_message(m, last_continues and m is messages[-1]) for m in messages]
    text = render(copies, list(map(labels.in_tool, tools)))
    shown = set(map(int, LABEL.findall(text)))
    for number, (what, lost) in enumerate(labels.texts):
        if 2 * number not in shown or 2 * number + 1 not in shown:  # the labels before and after it
            return f"{what} {lost.strip()[:60]!r}"
    return None


class Labels:
    """Makes the copy of a conversation in which each text stands between two numbers."""

    def __init__(self, tags: ReasoningTags) -> None:
        self._tags = tags
        self.texts: list[tuple[str, str]] = []  # (what kind of text, the text)

    def in_message(self, message: Message, continues: bool) -> Message:
        """Reasoning may be dropped, unless it is in the message that the reply continues."""
        what, content = f"the {message['role']}'s text", message["content"]
        if isinstance(content, list):
            content = [
                part | {"text": self._in_text(what, part["text"], continues)} if "text" in part else part
                for part in content
            ]
        else:
            content = self._in_text(what, content, continues)
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(self._in_call, message["tool_calls"]))}
        return message | {"content": content}

    def in_tool(self, node: Any) -> Any:
        if isinstance(node, list):
            return list(map(self.in_tool, node))
        if not isinstance(node, dict):
            return node
        if isinstance(function := node.get("function"), dict) and isinstance(function.get("name"), str):
            # A tool may have no description, and must still be shown.
            node = node | {
                "function": function | {"description": function.get("description") or function["name"]}
            }
        return {
            key: self._around("the description", value)
            if key == "description" and isinstance(value, str)
            else self.in_tool(value)
            for key, value in node.items()
        }

    def _in_text(self, what: str, text: str, with_reasoning: bool) -> str:
        """Mentions of the tags are hidden by now, so those that are in view enclose reasoning."""
        thought, closed, answer = text.rpartition(self._tags.close)
        if with_reasoning:
            before, opened, reasoning = thought.rpartition(self._tags.open)
            thought = before + opened + self._around(what, reasoning)
        return thought + closed + self._around(what, answer)

    def _in_call(self, call: Json) -> Json:
        """A template may look a tool's name up, so that gets no label. An extra argument stands for it."""
        function = call["function"]
        arguments = {
            key: self._around("the argument", value) if isinstance(value, str) else value
            for key, value in function["arguments"].items()
        }
        arguments[PREFIX] = self._around("the call to", function["name"])
        return call | {"function": function | {"arguments": arguments}}

    def _around(self, what: str, text: str) -> str:
        if not text.strip():
            return text
        number = 2 * len(self.texts)
        self.texts.append((what, text))
        return f"{PREFIX}{number:08} {text} {PREFIX}{number + 1:08}"
