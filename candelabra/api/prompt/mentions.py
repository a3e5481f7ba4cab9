"""Keep a template from cutting a text at a <think> or </think> that the text only mentions.

Many templates take whatever precedes </think> for old reasoning, and drop it. So while a template runs, half
a surrogate pair, which no request can hold, stands for each such tag.
"""

from candelabra.api.prompt.conversation import CLOSE, OPEN, Message

HIDDEN_OPEN, HIDDEN_CLOSE = "\udbfc", "\udbfd"


def hide_mentions(messages: list[Message], last_continues: bool) -> list[Message]:
    """The tags around reasoning that a client wrote into an assistant's message stay in view."""
    return [
        message | {"content": hidden_content(message, last_continues and message is messages[-1])}
        for message in messages
    ]


def hidden_content(message: Message, continues: bool) -> str:
    text: str = message["content"]
    if message["role"] != "assistant" or "reasoning_content" in message:
        return hide(text)
    reasoning, closed, answer = text.partition(CLOSE)
    before, opened, inside = reasoning.partition(OPEN)
    if opened and not before.strip() and (closed or continues):
        return before + OPEN + hide(inside) + closed + hide(answer)
    if continues and not opened:  # a prefill may close the reasoning that the template opens
        return reasoning + closed + hide(answer)
    return hide(text)


def hide(text: str) -> str:
    return text.replace(OPEN, HIDDEN_OPEN).replace(CLOSE, HIDDEN_CLOSE)


def reveal_mentions(text: str) -> str:
    return text.replace(HIDDEN_OPEN, OPEN).replace(HIDDEN_CLOSE, CLOSE)
