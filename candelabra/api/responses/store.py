"""The latest responses, kept in memory so that a request can go on from one.

A response is read and cancelled with the key that made it, as those requests have no body for a salt. To go
on from it or to refer to its items takes the same salt too. To anyone else, it does not exist.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from functools import partial

import msgspec
from msgspec import Struct

from candelabra.api.backlog import Backlog
from candelabra.api.http import limits
from candelabra.api.http.errors import NotStored
from candelabra.api.http.transport import Json
from candelabra.api.responses.items import Item
from candelabra.api.responses.reply import ResponsesReply
from candelabra.errors import RequestError

# Limits on the responses that a client has received. Those not yet fetched count against the backlog's.
MAX_RESPONSES = 16384
MAX_BYTES = 256 << 20


class RunningResponse(Struct):
    key: bytes
    owner: bytes
    reply: ResponsesReply


class StoredResponse(Struct):
    """A finished response, as JSON, whose size is known. It has its whole history, so older ones can go."""

    key: bytes
    owner: bytes
    history: bytes
    response: bytes
    output: dict[str, bytes]  # by id

    @property
    def size(self) -> int:
        return len(self.history) + len(self.response) + sum(map(len, self.output.values()))


class ResponseStore:
    """Running and finished responses.

    Only the event loop changes it. A thread may call `history` and `resolve`.
    """

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._running: dict[str, RunningResponse] = {}  # the queue's limit bounds these
        self._responses: dict[str, StoredResponse] = {}
        self._items: dict[tuple[bytes, str], bytes] = {}  # by owner and id
        self._evictable: defaultdict[bytes, deque[str]] = defaultdict(deque)  # by key, oldest first
        self._sizes: Counter[bytes] = Counter()  # by key, of the evictable ones

    def add(self, reply: ResponsesReply, history: bytes, key: bytes, owner: bytes, background: bool) -> None:
        response = reply.whole()
        if background:
            self._backlog.add(response["id"], key, len(history) + len(msgspec.json.encode(response)))
        self._running[response["id"]] = RunningResponse(key, owner, reply)
        reply.on_end = partial(self._keep, history)

    def get(self, response_id: str, key: bytes) -> bytes:
        if (running := self._running.get(response_id)) and running.key == key:
            return msgspec.json.encode(running.reply.whole())
        if (stored := self._responses.get(response_id)) and stored.key == key:
            return stored.response
        raise NotStored(f"no response {response_id!r} is stored")

    def fetch(self, response_id: str, key: bytes) -> bytes:
        """As `get`, for a client that is sent the answer. From then on, a result may be evicted."""
        response = self.get(response_id, key)
        if response_id in self._backlog:
            if response_id in self._running:
                self._backlog.note_poll(response_id)
            else:
                self._backlog.remove(response_id)
                self._allow_eviction(response_id)
        return response

    def cancel(self, response_id: str, key: bytes) -> None:
        if (running := self._running.get(response_id)) and running.key == key:
            running.reply.cancel()

    def history(self, response_id: str, owner: bytes) -> list[Item]:
        param = "previous_response_id"
        if (running := self._running.get(response_id)) and running.owner == owner:
            raise RequestError(f"the response {response_id!r} has not ended yet", param)
        if (stored := self._responses.get(response_id)) is None or stored.owner != owner:
            message = f"no response {response_id!r} is stored: send the whole conversation as `input`"
            raise NotStored(message, param, "previous_response_not_found")
        output = [msgspec.json.decode(item, type=Item) for item in stored.output.values()]
        return msgspec.json.decode(stored.history, type=list[Item]) + output

    def resolve(self, items: list[Item], owner: bytes) -> Iterator[Item]:
        """A reference stands for its item, and counts as much towards the size of the body."""
        size = 0
        question = max((place for place, item in enumerate(items) if item.role == "user"), default=0)
        for place, item in enumerate(items):
            if not item.is_reference:
                yield item
            elif stored := self._items.get((owner, item.id or "")):
                size += len(stored)
                limits.BODY.check(size, "input")
                yield msgspec.json.decode(stored, type=Item)
            elif place < question:  # it leaves a note, or a restart would end the conversation for good
                yield item
            else:
                raise NotStored(f"no item {item.id!r} is stored: send the item itself", "input")

    def _keep(self, history: bytes, response: Json) -> None:
        response_id = response["id"]
        running = self._running[response_id]
        output = {item["id"]: msgspec.json.encode(item) for item in response["output"]}
        stored = StoredResponse(running.key, running.owner, history, msgspec.json.encode(response), output)
        self._responses[response_id] = stored
        self._items |= {(stored.owner, item_id): item for item_id, item in output.items()}
        del self._running[response_id]  # only now, so that a thread finds it in one place or the other
        if response_id in self._backlog:
            self._backlog.finish(response_id, stored.size)
        else:
            self._allow_eviction(response_id)

    def _allow_eviction(self, response_id: str) -> None:
        """The key that holds the most loses its oldest, so that a busy key evicts only its own."""
        stored, queues = self._responses[response_id], self._evictable
        queues[stored.key].append(response_id)
        self._sizes[stored.key] += stored.size
        while self._sizes.total() > MAX_BYTES:
            self._evict(max(queues, key=lambda key: self._sizes[key]))
        while sum(map(len, queues.values())) > MAX_RESPONSES:
            self._evict(max(queues, key=lambda key: len(queues[key])))

    def _evict(self, key: bytes) -> None:
        oldest = self._responses.pop(self._evictable[key].popleft())
        self._sizes[key] -= oldest.size
        for item_id in oldest.output:
            del self._items[oldest.owner, item_id]
