"""The one form of a conversation, into which every dialect translates its own."""

from itertools import takewhile
from typing import Literal, NoReturn

import jiter
from msgspec import Struct

from candelabra.api.http import limits
from candelabra.api.http.transport import Json
from candelabra.api.tools import Tool, ToolChoice
from candelabra.api.workers.pausable import yield_point
from candelabra.errors import RequestError

Message = Json  # in the form that chat templates read
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# In a message's text, an image is its URL between two of these. No request can hold half a surrogate pair.
IMAGE = "\udbfe"


class Thinking(Struct, frozen=True):
    """What a request asks of the reasoning. None leaves a setting to the template."""

    enabled: bool | None = None
    effort: Effort | None = None
    budget: int | None = None  # in tokens
    enabled_by_default: bool | None = None  # the API's own rule, which the server's settings overrule


class Conversation(Struct, frozen=True, kw_only=True):
    """All that goes into a chat prompt."""

    messages: list[Message]
    tools: list[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    variables: Json = {}  # for the template
    documents: list[dict[str, str]] = []
    ending: Literal["reply", "continue", "none"] = "reply"  # what follows the last message

    def __post_init__(self) -> None:
        limits.MESSAGES.check(len(self.messages), "messages")
        limits.TOOLS.check(len(self.tools), "tools")

    def callable_tools(self) -> list[Tool]:
        choice, tools = self.tool_choice, {tool.name: tool for tool in self.tools}
        for name in choice.names or ():
            if name not in tools:
                raise RequestError(
                    f"`tool_choice` names {name!r}, which is not among the tools", "tool_choice"
                )
        chosen = list(tools.values()) if choice.names is None else [tools[name] for name in choice.names]
        if choice.mode == "required" and not chosen:
            raise RequestError("`tool_choice` demands a call, but there is no tool to call", "tool_choice")
        return [] if choice.mode == "none" else chosen


def past_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """A call in the history. A model can write broken arguments, so they must be welcome back."""
    yield_point()
    if isinstance(arguments, str):
        limits.CONTAINERS.check(arguments.count("[") + arguments.count("{"))
        found = read_arguments(arguments.strip() or "{}", cut_strings=True)
        arguments = {"arguments": arguments} if found is None else found
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_arguments(text: str, cut_strings: bool) -> Json | None:
    """As much of a JSON object as the text holds. `cut_strings` keeps a string that never ends."""
    try:
        value = jiter.from_json(
            text.encode(), allow_inf_nan=False, partial_mode="trailing-strings" if cut_strings else "on"
        )
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def add_to_reply(
    messages: list[Message], text: str = "", reasoning: str = "", call: Json | None = None
) -> None:
    """Extend the assistant's turn, for the dialects that send it in several parts."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    turn = messages[-1]
    extend(turn, "content", text)
    if IMAGE in reasoning:
        raise RequestError("reasoning cannot hold an image", "input")
    if reasoning:
        extend(turn, "reasoning_content", reasoning)
    if call:
        turn.setdefault("tool_calls", []).append(call)


def extend(turn: Message, key: str, more: str) -> None:
    """Append to a text of the turn.

    The text is taken out first: Python extends a string in place only while nothing else holds it, and
    copies would take quadratic time.
    """
    text, turn[key] = turn.get(key, ""), ""
    ends = text[-1:], more[:1]
    if all(end.strip() and end != IMAGE for end in ends):  # or else two words would fuse into one
        text += "\n\n"
    text += more
    turn[key] = text


def image_text(url: object, param: str) -> str:
    if not isinstance(url, str):
        raise RequestError("an image must come in the request itself, in base64", param)
    return f"{IMAGE}{url}{IMAGE}"  # one copy, where `+` would make two


def paragraphs(*texts: str) -> str:
    """Join texts by blank lines. A template sets an image apart by itself, so none goes beside an image."""
    pieces: list[str] = []
    for text in filter(None, texts):
        if pieces and not pieces[-1].endswith(IMAGE) and not text.startswith(IMAGE):
            pieces.append("\n\n")
        pieces.append(text)
    return "".join(pieces)


def split_system(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """The system messages at the start, and the rest."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    return leading, messages[len(leading) :]


def refuse_content(kind: str, param: str) -> NoReturn:
    raise RequestError(f"content of type `{kind}` is not supported: send only text and images", param)
