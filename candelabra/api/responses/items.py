"""The items of a Responses request's `input`, and their translation for the template."""

from typing import Any, Literal

from msgspec import Struct

from candelabra.api.common.seal import unseal
from candelabra.api.common.structured_output import ResponseFormat
from candelabra.api.common.table import names
from candelabra.api.common.thinking_body import EffortWord
from candelabra.api.http.transport import Json
from candelabra.api.openai.parts import Content, ContentPart, joined, texts_of, words_of
from candelabra.api.prompt.conversation import (
    Message,
    add_note,
    add_to_reply,
    message_of,
    note,
    paragraphs,
    past_call,
    tool_change,
    tool_result,
)
from candelabra.api.responses.client_tools import as_written
from candelabra.api.responses.other_items import add_other_item
from candelabra.api.responses.tools import ResponsesTool, flat_name, flatten
from candelabra.api.responses.updates import ToolUpdate, objection_to
from candelabra.api.tools import INPUT
from candelabra.errors import RequestError

CALLERS = "function", "custom_tool", "shell", "local_shell", "apply_patch", "computer"
CALLS = {f"{caller}_call" for caller in (*CALLERS, "tool_search")}
OUTPUTS = {f"{caller}_call_output" for caller in CALLERS} | {"tool_search_output"}
CONTROLS = names("additional_tools configuration_update compaction_trigger")  # the body acts on these
ITEM_TYPES = CALLS | OUTPUTS | CONTROLS | names("message agent_message reasoning item_reference")
ONE_ACTION = "computer_use_preview"  # the tool `computer` takes a list of its actions


def reads_item(fields: Json) -> bool:
    return (fields.get("type") or "message") in ITEM_TYPES


class ShellOutcome(Struct):
    type: Literal["exit", "timeout"]
    exit_code: int | None = None


class ToolOutput(ContentPart, omit_defaults=True):
    """A part of a tool's output: as a message's, or what one shell command did."""

    stdout: str = ""
    stderr: str = ""
    outcome: ShellOutcome | None = None

    def as_text(self) -> str:
        if self.outcome is None:
            return super().as_text()
        ending = "Timed out." if self.outcome.type == "timeout" else f"Exit code: {self.outcome.exit_code}"
        return paragraphs(self.stdout, self.stderr and f"stderr: {self.stderr}", ending)


class ReasoningUpdate(Struct):
    effort: EffortWord | None = None


class TextUpdate(Struct):
    format: ResponseFormat | None = None


class Item(Struct, omit_defaults=True):
    """The fields of every type of item that is read."""

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    author: str | None = None
    recipient: str | None = None
    content: Content = None
    summary: Content = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    action: str | Json | None = None
    actions: list[Json] | None = None
    operation: Json | None = None
    output: str | list[ToolOutput] | ToolOutput | None = None
    tools: list[ResponsesTool] | ToolUpdate | None = None
    reasoning: ReasoningUpdate | None = None
    text: TextUpdate | None = None
    as_sent: Json | None = None  # an item of any other type

    @property
    def is_reference(self) -> bool:
        has_only_id = self.type is None and self.role is None and self.id is not None
        return self.type == "item_reference" or has_only_id

    def added_tools(self) -> list[ResponsesTool]:
        """Those that a search has found, or that the client has added in mid-conversation."""
        return [tool for tool in self._defined_tools() if not objection_to(tool)]

    def add_to(self, messages: list[Message]) -> None:
        # The output of a local shell has its call's id as its own.
        call_id, kind = self.call_id or self.id or "", self.type or "message"
        if self.as_sent is not None:
            add_other_item(self.as_sent, messages)
        elif self.is_reference:
            add_note(messages, note("an item of this conversation that is no longer stored"))
        elif kind == "message":
            self._add_message(messages)
        elif kind == "agent_message":  # between Codex's agents
            heading = f"Message from {self.author or 'an agent'} to {self.recipient or 'you'}:"
            messages.append({"role": "user", "content": paragraphs(heading, joined(self.content))})
        elif kind == "reasoning":
            text = words_of(self.content) or unseal(self.encrypted_content or "")
            add_to_reply(messages, reasoning=text or words_of(self.summary))
        elif kind in CALLS:
            add_to_reply(messages, call=past_call(call_id, *self._call(kind.removesuffix("_call"))))
        elif kind in OUTPUTS:
            messages.append(tool_result(call_id, self._result()))
        elif left_out := self._tools_left_out():
            add_note(messages, left_out)

    def _add_message(self, messages: list[Message]) -> None:
        if self.role is None:
            raise RequestError("a message needs a `role`", "input")
        if self.role == "assistant":
            add_to_reply(messages, text=joined(self.content))
        else:
            messages.append(message_of("user" if self.role == "user" else "system", texts_of(self.content)))

    def _defined_tools(self) -> list[ResponsesTool]:
        return self.tools.definitions() if isinstance(self.tools, ToolUpdate) else self.tools or []

    def _tools_left_out(self) -> str:
        objections = filter(None, map(objection_to, self._defined_tools()))
        return paragraphs(*(note(f"a tool that was added, as {why}") for why in objections))

    def _call(self, caller: str) -> tuple[str, Any]:
        """The function's name and its arguments, as the model wrote them."""
        name = flat_name(self.name or "", self.namespace)
        match caller:
            case "function":
                return name, self.arguments
            case "custom_tool":
                return name, {INPUT: self.input or ""}
            case "tool_search":
                return caller, self.arguments
            case "computer" if self.actions:
                return caller, {"actions": [as_written(ONE_ACTION, action) for action in self.actions]}
        given = self.operation or self.action or {}
        name = ONE_ACTION if caller == "computer" else caller
        return name, given if isinstance(given, str) else as_written(name, given)

    def _result(self) -> str:
        if self.type == "tool_search_output":
            found = (tool_change(tool.name, True) for tool, _ in flatten(self.added_tools()))
            return paragraphs(*found, self._tools_left_out()) or "No tool was found."
        parts = [self.output] if isinstance(self.output, ToolOutput) else self.output or ""
        text = parts if isinstance(parts, str) else paragraphs(*(part.as_text() for part in parts))
        if self.status == "failed":
            return f"Error: {text}"
        return text or ("Done." if self.type == "apply_patch_call_output" else "")
