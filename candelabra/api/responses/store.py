"""The latest responses, kept in memory so that a request can go on from one."""

import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException

from candelabra.api.responses.body import Item
from candelabra.api.responses.reply import ResponsesReply
from candelabra.api.transport import Json
from candelabra.errors import RequestError

MAX_RESPONSES = 4096
MAX_BYTES = 256 << 20


class Stored(Struct):
    """As JSON, whose size is known. Each holds its whole history, so that older ones can go."""

    history: bytes
    response: bytes
    reply: ResponsesReply | None  # while it runs
    item_ids: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return len(self.history) + len(self.response)

    def output(self) -> list[Item]:
        return msgspec.convert(msgspec.json.decode(self.response)["output"], list[Item])


class Store:
    """Only the event loop changes it. `history` and `resolve` are safe in a thread."""

    def __init__(self) -> None:
        self._responses: dict[str, Stored] = {}  # oldest first
        self._by_item: dict[str, Stored] = {}
        self._size = 0

    def add(self, reply: ResponsesReply, history: bytes) -> None:
        response = reply.whole()
        self._keep(response["id"], Stored(history, msgspec.json.encode(response), reply))
        reply.on_end = self._ended

    def get(self, response_id: str) -> Stored:
        if stored := self._responses.get(response_id):
            return stored
        raise HTTPException(404, f"no response {response_id!r} is stored")

    def history(self, response_id: str) -> list[Item]:
        stored, param = self._responses.get(response_id), "previous_response_id"
        if stored is None:
            message = f"no response {response_id!r} is stored: send the whole conversation as `input`"
            raise RequestError(message, param, "previous_response_not_found")
        if stored.reply:
            raise RequestError(f"the response {response_id!r} has not ended yet", param)
        return msgspec.json.decode(stored.history, type=list[Item]) + stored.output()

    def resolve(self, item: Item) -> Item:
        if not item.is_reference:
            return item
        if stored := self._by_item.get(item.id or ""):
            return next(known for known in stored.output() if known.id == item.id)
        raise RequestError(f"no item {item.id!r} is stored: send the item itself", "input")

    def _ended(self, response: Json) -> None:
        if response["id"] in self._responses:
            history = self._drop(response["id"]).history
            item_ids = tuple(item["id"] for item in response["output"])
            self._keep(response["id"], Stored(history, msgspec.json.encode(response), None, item_ids))

    def _keep(self, response_id: str, stored: Stored) -> None:
        self._responses[response_id] = stored
        self._by_item |= dict.fromkeys(stored.item_ids, stored)
        self._size += stored.size
        while len(self._responses) > MAX_RESPONSES or self._size > MAX_BYTES:
            oldest = self._drop(next(iter(self._responses)))
            if oldest.reply and oldest.reply.whole()["background"]:  # nobody could fetch its result
                oldest.reply.cancel()

    def _drop(self, response_id: str) -> Stored:
        stored = self._responses.pop(response_id)
        self._size -= stored.size
        for item_id in stored.item_ids:
            del self._by_item[item_id]
        return stored
