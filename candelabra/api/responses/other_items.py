"""Input items that this server never writes and that `Item` has no fields for.

A vendor's own tools look to the model like any other. They are known by their type's ending, as new ones
will be.
"""

from typing import Any

from candelabra.api.common.outline import BOOKKEEPING, ENCODED_NOTE, is_encoded, labelled, outline
from candelabra.api.http.transport import Json
from candelabra.api.prompt.conversation import (
    Message,
    add_note,
    add_to_reply,
    as_url,
    note,
    past_call,
    tool_result,
)

COMPACTIONS = "compaction", "compaction_summary", "context_compaction"  # the last two are Codex's
RESULT_FIELDS = "output", "outputs", "result", "results", "error", "tools"
NOT_ARGUMENTS = BOOKKEEPING | {*RESULT_FIELDS, "type", "status", "approval_request_id", "container_id"}


def add_other_item(item: Json, messages: list[Message]) -> None:
    kind, call_id = str(item.get("type")), str(item.get("call_id") or item.get("id") or "")
    if kind in COMPACTIONS:
        add_note(messages, note("a summary of the conversation up to here, which another server encrypted"))
    elif kind.endswith("_call") or kind == "program":
        add_to_reply(messages, call=past_call(call_id, *call_of(item)))
        if "call_id" not in item or result_of(item):  # then no other item holds the result
            messages.append(tool_result(call_id, result_of(item) or f"status: {item.get('status')}"))
    elif kind.endswith("_output") and "call_id" in item:
        messages.append(tool_result(call_id, result_of(item) or labelled(item)))
    else:
        add_note(messages, labelled(item))


def call_of(item: Json) -> tuple[str, Any]:
    """The function's name and its arguments."""
    if item["type"] == "mcp_call":
        return f"{item.get('server_label')}__{item.get('name')}", item.get("arguments")
    arguments = {
        name: ENCODED_NOTE if isinstance(value, str) and is_encoded(value) else value
        for name, value in item.items()
        if name not in NOT_ARGUMENTS and value is not None
    }
    return item["type"].removesuffix("_call"), arguments


def result_of(item: Json) -> str:
    results = {name: item[name] for name in RESULT_FIELDS if item.get(name)}
    if item["type"] == "image_generation_call" and isinstance(results.get("result"), str):
        results["result"] = as_url(results["result"], "image/png")
    return outline([results.pop("output", None), results])
