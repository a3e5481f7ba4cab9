"""The latest responses, kept in memory so that a request can go on from one."""

from collections.abc import Iterator
from functools import partial

import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException

from candelabra.api import limits
from candelabra.api.responses.body import Item
from candelabra.api.responses.reply import ResponsesReply
from candelabra.api.transport import Json
from candelabra.errors import RequestError

MAX_RESPONSES = 2 * limits.QUEUE.most  # a full queue of background responses must fit
MAX_BYTES = 256 << 20


class Stored(Struct):
    """As JSON, whose size is known. Each holds its whole history, so that older ones can go."""

    history: bytes
    response: bytes
    output: dict[str, bytes]  # by id

    @property
    def size(self) -> int:
        return len(self.history) + len(self.response) + sum(map(len, self.output.values()))


class Store:
    """Only the event loop changes it. `history` and `resolve` are safe in a thread."""

    def __init__(self) -> None:
        self._running: dict[str, ResponsesReply] = {}  # the queue's limit bounds these
        self._responses: dict[str, Stored] = {}  # oldest first
        self._items: dict[str, bytes] = {}
        self._size = 0

    def add(self, reply: ResponsesReply, history: bytes) -> None:
        self._running[reply.whole()["id"]] = reply
        reply.on_end = partial(self._keep, history)

    def get(self, response_id: str) -> bytes:
        if reply := self._running.get(response_id):
            return msgspec.json.encode(reply.whole())
        if stored := self._responses.get(response_id):
            return stored.response
        raise HTTPException(404, f"no response {response_id!r} is stored")

    def cancel(self, response_id: str) -> None:
        if reply := self._running.get(response_id):
            reply.cancel()

    def history(self, response_id: str) -> list[Item]:
        param = "previous_response_id"
        if response_id in self._running:
            raise RequestError(f"the response {response_id!r} has not ended yet", param)
        if (stored := self._responses.get(response_id)) is None:
            message = f"no response {response_id!r} is stored: send the whole conversation as `input`"
            raise RequestError(message, param, "previous_response_not_found")
        output = [msgspec.json.decode(item, type=Item) for item in stored.output.values()]
        return msgspec.json.decode(stored.history, type=list[Item]) + output

    def resolve(self, items: list[Item]) -> Iterator[Item]:
        """A reference stands for its item, and counts as much towards the size of the body."""
        size = 0
        for item in items:
            if not item.is_reference:
                yield item
            elif stored := self._items.get(item.id or ""):
                limits.BODY.check(size := size + len(stored), "input")
                yield msgspec.json.decode(stored, type=Item)
            else:
                raise RequestError(f"no item {item.id!r} is stored: send the item itself", "input")

    def _keep(self, history: bytes, response: Json) -> None:
        output = {item["id"]: msgspec.json.encode(item) for item in response["output"]}
        self._responses[response["id"]] = stored = Stored(history, msgspec.json.encode(response), output)
        self._items |= output
        self._size += stored.size
        del self._running[response["id"]]
        while len(self._responses) > MAX_RESPONSES or self._size > MAX_BYTES:
            oldest = self._responses.pop(next(iter(self._responses)))
            self._size -= oldest.size
            for item_id in oldest.output:
                del self._items[item_id]
