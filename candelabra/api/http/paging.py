"""A list that the SDKs read a page at a time."""

from typing import TypeVar

from starlette.requests import Request

from candelabra.api.http.transport import Json, parse
from candelabra.errors import RequestError

T = TypeVar("T")


def parse_query(request: Request, shape: type[T]) -> T:
    return parse(dict(request.query_params), shape)


def index_of(entry_id: str, entries: list[Json], param: str) -> int:
    for index, entry in enumerate(entries):
        if entry["id"] == entry_id:
            return index
    raise RequestError(f"`{param}` names {entry_id[:200]!r}, which is not in the list", param)


def page(entries: list[Json], has_more: bool, no_id: str | None) -> Json:
    """`no_id` stands for the ids of an empty page."""
    first, last = (entries[0]["id"], entries[-1]["id"]) if entries else (no_id, no_id)
    return {"data": entries, "has_more": has_more, "first_id": first, "last_id": last}
