"""The one form of a conversation, into which every dialect translates its own."""

import json
import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Literal

import jiter
from msgspec import Struct

from candelabra.api.http import limits
from candelabra.api.http.surrogates import mend_surrogates
from candelabra.api.http.transport import Json
from candelabra.api.tools import Tool, ToolChoice
from candelabra.api.workers.pausable import yield_point
from candelabra.errors import RequestError

Message = Json  # in the form that chat templates read
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# In a message's text, what is not text stands between two of these marks, until attachments.py decides on it.
# No request can hold half a surrogate pair.
IMAGE = "\udbfe"  # its URL
FILE = "\udbfb"  # its name as JSON, a newline, and its `data:` URL
REFUSAL = "\udbfa"  # an error's message, for use only if this is the user's newest input
UNTRUSTED = "\udbf9"  # a text that neither side wrote; prompts.py keeps its tags from becoming tokens
RESENT = "is resent"  # a key of a message, which attachments.py removes
REMINDER = "<system-reminder>"

URL_SCHEME = re.compile(r"[a-z]+:", re.IGNORECASE)
REMOTE_URL = re.compile(r"[a-z0-9]+://\S*", re.IGNORECASE)
BASE64 = re.compile(r"[A-Za-z0-9+/=\r\n]*")
IMAGE_URL = re.compile(r"data:image/(?!svg)", re.IGNORECASE)  # an SVG file is text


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


def past_call(call_id: str, name: str, arguments: object) -> Json:
    """A call in the history. A model can write broken arguments, so they must be welcome back."""
    yield_point()
    if isinstance(arguments, str):
        limits.CONTAINERS.check(arguments.count("[") + arguments.count("{"))
        found = read_arguments(without_lone_surrogates(arguments.strip()) or "{}", cut_strings=True)
        arguments = arguments if found is None else found
    if not isinstance(arguments, dict):
        arguments = {} if arguments is None else {"arguments": arguments}
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def without_lone_surrogates(json_text: str) -> str:
    data = bytearray(json_text.encode())
    for _ in mend_surrogates(data):
        yield_point()
    return data.decode()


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


def message_of(role: str, parts: list[str]) -> Message:
    """A message of several parts, which is marked if it seems to be sent again.

    After a refusal, some agents keep the user's message and join the next ones to it. So what two texts
    follow is no longer taken for new.
    """
    texts = list(takewhile(is_plain, reversed(parts)))
    is_resent = len(texts) < len(parts) and sum(bool(text) and not is_reminder(text) for text in texts) > 1
    return {"role": role, "content": paragraphs(*parts)} | ({RESENT: True} if is_resent else {})


def is_plain(text: str) -> bool:
    return not any(mark in text for mark in (IMAGE, FILE, REFUSAL))


def is_reminder(text: str) -> bool:
    return text.lstrip().startswith(REMINDER)


def add_note(messages: list[Message], text: str) -> None:
    """For what neither side said. The adapter puts it where the template can show it."""
    messages.append({"role": "system", "content": text})


def tool_result(call_id: str, text: str) -> Message:
    return {"role": "tool", "content": text, "tool_call_id": call_id}


def tool_change(name: str, is_available: bool) -> str:
    return f"The tool {name} is {'' if is_available else 'no longer '}available."


def as_url(data: str, media_type: str = "") -> str:
    """Some fields take bare base64 as well as a URL."""
    return data if URL_SCHEME.match(data[:20]) else f"data:{media_type};base64,{data}"


def image_text(url: str | None) -> str:
    if url is None:
        return unsupported("an image must come in the request itself, in base64")
    return f"{IMAGE}{url}{IMAGE}"  # one copy, where `+` would make two


def file_text(data: str | None, name: str | None = None) -> str:
    """`data` is a `data:` URL or bare base64. Anything else but a URL is taken for the file's own text."""
    label = json.dumps(name[:300] if name else "untitled", ensure_ascii=False)
    if data is None or REMOTE_URL.fullmatch(data[:4096]):
        return unsupported(f"the file {label} must come in the request itself: this server fetches nothing")
    if IMAGE_URL.match(data):
        return image_text(data)
    if data[:5].lower() == "data:":
        header = ""
    elif BASE64.fullmatch(data[:1000]):
        header = "data:;base64,"
    else:
        header, data = "data:,", data.replace("%", "%25")
    return f"{FILE}{label}\n{header}{data}{FILE}"


def note(missing: str) -> str:
    """Tells the model that something was there, so that it neither guesses nor says that nothing was sent."""
    return f"[Not shown: {missing}]"


def untrusted(text: str) -> str:
    return text and f"{UNTRUSTED}{text.replace(UNTRUSTED, '')}{UNTRUSTED}"  # one may hold another


def refusal(reason: str) -> str:
    """An error in the user's newest input, and nothing elsewhere."""
    return f"{REFUSAL}{reason}{REFUSAL}"


def unsupported(reason: str) -> str:
    """An error in the user's newest input, and a note elsewhere."""
    return refusal(reason) + note(reason)


def split_at(mark: str, text: str) -> Iterator[str]:
    """As `text.split(mark)`, which would hold the GIL while it copied all of a message's URLs."""
    start = 0
    while (end := text.find(mark, start)) >= 0:
        yield_point()
        yield text[start:end]
        start = end + 1
    yield text[start:]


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
