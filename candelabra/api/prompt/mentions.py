"""Keep a template from cutting a text at a reasoning tag that the text only mentions.

Many templates take whatever precedes the closing tag for old reasoning, and drop it. So while a template
runs, each such tag is replaced by half a surrogate pair, a character that no request can hold.
"""

from candelabra.api.prompt.conversation import Message
from candelabra.api.reply.format import ReasoningTags

HIDDEN_OPEN, HIDDEN_CLOSE = "\udbfc", "\udbfd"


def hide_mentions(messages: list[Message], tags: ReasoningTags, last_continues: bool) -> list[Message]:
    """The tags around reasoning that a client wrote into an assistant's message stay in view."""
    return [
        message | {"content": hidden_content(message, tags, last_continues and message is messages[-1])}
        for message in messages
    ]


def hidden_content(message: Message, tags: ReasoningTags, continues: bool) -> str:
    text: str = message["content"]
    if message["role"] != "assistant" or "reasoning_content" in message:
        return hide(text, tags)
    reasoning, closed, answer = text.partition(tags.close)
    before, opened, inside = reasoning.partition(tags.open)
    if opened and not before.strip() and (closed or continues):
        return before + opened + hide(inside, tags) + closed + hide(answer, tags)
    if continues and not opened:  # a prefill may close the reasoning that the template opens
        return reasoning + closed + hide(answer, tags)
    return hide(text, tags)


def hide(text: str, tags: ReasoningTags) -> str:
    return text.replace(tags.open, HIDDEN_OPEN).replace(tags.close, HIDDEN_CLOSE)


def reveal(text: str, tags: ReasoningTags) -> str:
    return text.replace(HIDDEN_OPEN, tags.open).replace(HIDDEN_CLOSE, tags.close)
