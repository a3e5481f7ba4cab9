"""The items of a Responses request's `input`, and their translation for the template."""

from typing import Literal

from msgspec import Struct

from candelabra.api.common.seal import unseal
from candelabra.api.http.transport import Json
from candelabra.api.openai.chat_messages import ContentPart, joined
from candelabra.api.prompt.conversation import (
    Message,
    add_to_reply,
    image_text,
    paragraphs,
    past_call,
    refuse_content,
)
from candelabra.api.responses.client_tools import as_written
from candelabra.api.responses.tools import ResponsesTool, flat_name, flatten
from candelabra.api.tools import INPUT
from candelabra.errors import RequestError

CALLERS = "function", "custom_tool", "shell", "local_shell", "apply_patch", "computer"
CALLS = {f"{caller}_call" for caller in (*CALLERS, "tool_search")}
OUTPUTS = {f"{caller}_call_output" for caller in CALLERS}
ONE_ACTION = "computer_use_preview"  # the tool `computer` takes a list of its actions


class ShellOutcome(Struct):
    type: Literal["exit", "timeout"]
    exit_code: int | None = None


class ToolOutput(ContentPart, omit_defaults=True):
    """A part of a tool's output: text, an image, or what one shell command did."""

    type: str = ""
    stdout: str = ""
    stderr: str = ""
    outcome: ShellOutcome | None = None

    def as_text(self, param: str) -> str:
        if self.type == "computer_screenshot":
            return image_text(self.image_url, param)
        if self.outcome is None:
            return super().as_text(param)
        ending = "Timed out." if self.outcome.type == "timeout" else f"Exit code: {self.outcome.exit_code}"
        return paragraphs(self.stdout, self.stderr and f"stderr: {self.stderr}", ending)


class Item(Struct, omit_defaults=True):
    """The fields of every type of item that is read."""

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    action: str | Json | None = None
    actions: list[Json] | None = None
    operation: Json | None = None
    output: str | list[ToolOutput] | ToolOutput | None = None
    tools: list[ResponsesTool] | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or (self.type is None and self.role is None and bool(self.id))

    def add_to(self, messages: list[Message]) -> None:
        # The output of a local shell has its call's id as its own.
        call_id, kind = self.call_id or self.id or "", self.type or "message"
        if kind == "message" and self.role is None:
            raise RequestError("a message needs a `role`", "input")
        if kind == "message" and self.role == "assistant":
            add_to_reply(messages, text=joined(self.content, "input"))
        elif kind == "message":
            role = "user" if self.role == "user" else "system"
            messages.append({"role": role, "content": joined(self.content, "input")})
        elif kind == "reasoning":
            text = joined(self.content, "input") or unseal(self.encrypted_content or "")
            add_to_reply(messages, reasoning=text or joined(self.summary, "input"))
        elif kind in CALLS:
            add_to_reply(messages, call=past_call(call_id, *self._call(kind.removesuffix("_call"))))
        elif kind in OUTPUTS or kind == "tool_search_output":
            messages.append({"role": "tool", "content": self._result(), "tool_call_id": call_id})
        # A vendor's note that it searched says nothing: the findings are in its message.
        elif kind not in ("web_search_call", "additional_tools"):
            refuse_content(kind, "input")

    def _call(self, caller: str) -> tuple[str, str | Json]:
        """The function's name and its arguments, as the model wrote them."""
        name = flat_name(self.name or "", self.namespace)
        match caller:
            case "function":
                return name, self.arguments or ""
            case "custom_tool":
                return name, {INPUT: self.input or ""}
            case "tool_search":
                return caller, self.arguments or ""
            case "computer" if self.actions:
                return caller, {"actions": [as_written(ONE_ACTION, action) for action in self.actions]}
        given = self.operation or self.action or {}
        name = ONE_ACTION if caller == "computer" else caller
        return name, given if isinstance(given, str) else as_written(name, given)

    def _result(self) -> str:
        if self.type == "tool_search_output":
            found = (f"The tool {tool.name} is available." for tool, _ in flatten(self.tools or []))
            return paragraphs(*found) or "No tool was found."
        parts = [self.output] if isinstance(self.output, ToolOutput) else self.output or ""
        text = parts if isinstance(parts, str) else paragraphs(*(part.as_text("input") for part in parts))
        if self.status == "failed":
            return f"Error: {text}"
        return text or ("Done." if self.type == "apply_patch_call_output" else "")
