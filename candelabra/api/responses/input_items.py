"""A stored response's input, as the list that OpenAI's SDK pages through."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from candelabra.api.http.paging import index_of, page
from candelabra.api.http.transport import Json
from candelabra.api.workers.pausable import yield_point

# What a request may leave out and a listed item or part must have, by its type.
DEFAULTS: dict[str, Json] = {
    "computer_call": {"pending_safety_checks": []},
    "input_image": {"detail": "auto"},
    "output_text": {"annotations": []},
    "reasoning": {"summary": []},
    "tool_search_call": {"execution": "client"},
    "tool_search_output": {"execution": "client"},
}


class ItemsQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def list_items(history: bytes, response_id: str, query: ItemsQuery) -> Json:
    items = with_ids(msgspec.json.decode(history, type=list[Json]), response_id)
    if query.order == "desc":
        items.reverse()
    if query.after:
        items = items[index_of(query.after, items, "after") + 1 :]
    shown = list(map(in_full, items[: query.limit]))
    return {"object": "list"} | page(shown, len(items) > query.limit, no_id="")


def with_ids(items: list[Json], response_id: str) -> list[Json]:
    """An id is also the place where the next page begins, so one that repeats is replaced."""
    named: dict[str, Json] = {}
    for index, item in enumerate(items):
        yield_point()
        item_id = item.get("id")
        if not (item_id and isinstance(item_id, str)) or item_id in named:
            item_id = f"item_{response_id.removeprefix('resp_')}_{index}"
        named[item_id] = item | {"id": item_id}
    return list(named.values())


def in_full(item: Json) -> Json:
    kind = item.get("type") or ("message" if item.get("role") else "item_reference")
    item = with_defaults({"status": "completed"} | without_nulls(item) | {"type": kind})
    if item["type"] != "message":
        return item
    text_type = "output_text" if item.get("role") == "assistant" else "input_text"
    content = item.get("content", [])
    parts = content if isinstance(content, list) else [content]
    return item | {"content": [part_in_full(part, text_type) for part in parts]}


def part_in_full(part: str | Json, text_type: str) -> Json:
    if not isinstance(part, dict):
        part = {"type": "text", "text": part}
    is_text = part.get("type") in ("text", "input_text", "output_text")
    return with_defaults(without_nulls(part) | ({"type": text_type} if is_text else {}))


def with_defaults(fields: Json) -> Json:
    return DEFAULTS.get(str(fields.get("type")), {}) | fields


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
