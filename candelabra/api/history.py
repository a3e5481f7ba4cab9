"""Fit any conversation to what a chat template can show. One that it already shows is left alone."""

import json
from itertools import groupby

from msgspec import Struct

from candelabra.api.calls.choose import recognise, syntax_for
from candelabra.api.conversation import Message, join_parts, past_call
from candelabra.api.template import ChatTemplate, Runaway
from candelabra.api.tools import function_tool
from candelabra.api.transport import Json
from candelabra.errors import RequestError
from candelabra.settings import ToolFormat

TOOL_GUIDE = """You can call these tools:

{tools}

To call one, write exactly this, with its name and your arguments:

{example}"""


class Abilities(Struct, frozen=True, kw_only=True):
    """What a template shows, as opposed to dropping, moving or refusing it."""

    tools: bool
    calls: int  # in one turn: none, one, or any number (2)
    results: bool
    system: bool
    late_system: bool
    any_order: bool  # of user and assistant
    no_user: bool


def probe(template: ChatTemplate) -> Abilities:
    tools = [function_tool("probe_tool", "A tool.", None, False).spec]

    def shows(*messages: Message, words: str = "", tools: list[Json] | None = None) -> bool:
        """Whether the words, or else the contents, appear in their order."""
        try:
            text = template.render(list(messages), {"tools": tools}, add_generation_prompt=True)
        except Runaway:
            raise
        except RequestError:
            return False
        places = [
            text.find(word) for word in words.split() or [m["content"] for m in messages if m["content"]]
        ]
        return min(places) >= 0 and places == sorted(places)

    def calling(*names: str) -> Message:
        calls = [past_call("abcdefghi", name, {"key": "value"}) for name in names]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    system, user, assistant = ({"role": r, "content": f"probe_{r}"} for r in ("system", "user", "assistant"))
    again = user | {"content": "probe_again"}
    result = {"role": "tool", "content": "probe_result", "tool_call_id": "abcdefghi"}
    return Abilities(
        tools=shows(user, words="probe_tool", tools=tools),
        calls=shows(user, calling("probe_a"), words="probe_a", tools=tools)
        + shows(user, calling("probe_a", "probe_b"), words="probe_a probe_b", tools=tools),
        results=shows(user, calling("probe_a"), result, tools=tools),
        system=shows(system, user),
        late_system=shows(user, assistant, system, again) and shows(user, system),
        any_order=shows(assistant, user, again),
        no_user=shows(system),
    )


class Fitter:
    def __init__(self, template: ChatTemplate, tool_format: ToolFormat | None) -> None:
        self._can = probe(template)
        tool_format = tool_format or recognise(template.tool_source)
        # A model whose own syntax is unknown is told about its tools, and about Hermes' syntax, in words.
        self._native_tools = self._can.tools and tool_format is not None
        self._native_calls = self._can.calls if tool_format else 0
        self.syntax = syntax_for(tool_format or "hermes", template.tool_source)

    def fit(self, messages: list[Message], tools: list[Json]) -> tuple[list[Message], list[Json] | None]:
        """The messages and the tools to give the template."""
        can = self._can
        count = next((i for i, message in enumerate(messages) if message["role"] != "system"), len(messages))
        head = [message["content"] for message in messages[:count]]
        if tools and not self._native_tools:
            head.append(self._guide(tools))
        turns = [self._turn(message) for message in results_in_order(messages[count:])]
        if not can.late_system:
            turns = notes_in_place(turns)
        first = turns[0]["role"] if turns else None
        if first == "tool" or (first != "user" and not can.any_order) or not (can.no_user or has_user(turns)):
            turns.insert(0, {"role": "user", "content": ""})
        if head:
            turns.insert(0, {"role": "system" if can.system else "user", "content": paragraphs(*head)})
        return turns if can.any_order else alternating(turns), tools if tools and self._native_tools else None

    def _guide(self, tools: list[Json]) -> str:
        return TOOL_GUIDE.format(
            tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            example=self.syntax.write([past_call("", "tool_name", {"parameter": "value"})]),
        )

    def _turn(self, message: Message) -> Message:
        if message["role"] == "tool":
            if not self._can.results:
                return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
            return message | {"tool_call_id": self.syntax.call_id(message.get("tool_call_id", ""))}
        if not (calls := message.get("tool_calls")):
            return message
        if min(len(calls), 2) <= self._native_calls:
            return message | {
                "tool_calls": [call | {"id": self.syntax.call_id(call["id"])} for call in calls]
            }
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": paragraphs(message["content"], self.syntax.write(calls))}


def paragraphs(*texts: str) -> str:
    return join_parts("\n\n", filter(None, texts))


def has_user(messages: list[Message]) -> bool:
    return any(message["role"] == "user" for message in messages)


def results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so only its place tells the model which call a result answers."""
    ordered: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results and ordered:
            places = {call["id"]: i for i, call in enumerate(ordered[-1].get("tool_calls", ()))}
            if all(result.get("tool_call_id") in places for result in run):
                run.sort(key=lambda result: places[result["tool_call_id"]])
        ordered += run
    return ordered


def notes_in_place(messages: list[Message]) -> list[Message]:
    """Put each late system message into the turn before it.

    At the top it would spoil the cache. As a user's turn it would make a template drop the reasoning so far.
    """
    turns: list[Message] = []
    for is_note, run in groupby(messages, lambda message: message["role"] == "system"):
        if not is_note:
            turns += run
            continue
        notes = paragraphs(*(f"<system>\n{note['content']}\n</system>" for note in run))
        if turns[-1]["role"] == "assistant":
            turns.append({"role": "user", "content": notes})
        else:
            turns[-1] = turns[-1] | {"content": paragraphs(turns[-1]["content"], notes)}
    return turns


def alternating(messages: list[Message]) -> list[Message]:
    """Join neighbours of one role, for a template that wants the two sides to take turns."""

    def side(numbered: tuple[int, Message]) -> object:
        number, message = numbered
        return number if message["role"] == "tool" or "tool_calls" in message else message["role"]

    runs = ([message for _, message in run] for _, run in groupby(enumerate(messages), side))
    return [run[-1] | {"content": paragraphs(*(message["content"] for message in run))} for run in runs]
