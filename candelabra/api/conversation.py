"""A conversation, as every dialect states it once its own spelling is gone."""

import logging
import re
from functools import lru_cache
from typing import Any, Literal, NoReturn

import jiter
from msgspec import Struct

from candelabra.errors import RequestError

log = logging.getLogger(__name__)

Json = dict[str, Any]
Message = Json  # in the form that chat templates read
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolMode = Literal["auto", "none", "required"]

OPEN, CLOSE = "<think>", "</think>"
NAME_LETTER = r'[^\s<>"\\{}\[\]]'  # any other would end the name in some model's syntax


class Tool(Struct, frozen=True):
    name: str
    parameters: Json
    strict: bool
    spec: Json  # what the template shows

    def __post_init__(self) -> None:
        if not re.fullmatch(NAME_LETTER + "{1,256}", self.name):
            raise RequestError(
                f"the tool name {self.name[:300]!r} must have 1 to 256 characters, "
                "and no space, quote, backslash or bracket",
                "tools",
            )


class ToolChoice(Struct, frozen=True):
    mode: ToolMode = "auto"
    names: tuple[str, ...] | None = None  # the only tools that may be called
    parallel: bool = True


class Thinking(Struct, frozen=True):
    """None leaves each to the template."""

    enabled: bool | None = None
    effort: Effort | None = None
    budget: int | None = None  # in tokens

    @staticmethod
    def with_effort(effort: Effort | None, budget: int | None) -> "Thinking":
        return Thinking(None if effort is None else effort != "none", effort, budget)


class Conversation(Struct, frozen=True, kw_only=True):
    messages: list[Message]
    tools: list[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    variables: Json = {}  # for the template
    ending: Literal["reply", "continue", "none"] = "reply"  # what follows the last message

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


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Tool:
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return Tool(name, parameters, bool(strict), {"type": "function", "function": function})


def past_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """A call in the history. A model can write broken arguments, so they must be welcome back."""
    if isinstance(arguments, str):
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
    turn["content"] += text
    if reasoning:
        turn["reasoning_content"] = turn.get("reasoning_content", "") + reasoning
    if call:
        turn.setdefault("tool_calls", []).append(call)


def refuse_content(kind: str, param: str) -> NoReturn:
    what = "images are" if "image" in kind else f"content of type `{kind}` is"
    raise RequestError(f"{what} not supported: send only text", param)


@lru_cache(64)  # an agent repeats its tools with every request
def note_hosted_tools(kinds: frozenset[str]) -> None:
    if kinds:
        log.warning("leaving out tools that only a vendor's servers can run: %.300r", sorted(kinds))
