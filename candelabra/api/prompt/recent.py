"""A cache of what was made from a `data:` URL, since an agent sends the same ones again at each turn."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from candelabra.api.workers.pausable import yield_point

T = TypeVar("T")
CacheKey = tuple[bytes, bytes]  # the owner, and the URL's hash


def cache_key(url: str, owner: bytes) -> CacheKey:
    """Each owner has its own copy, or the time that a request takes would tell who else has sent the same."""
    yield_point()
    return owner, hashlib.sha256(url.encode()).digest()


class RecentCache(Generic[T]):
    """Keeps the values that were used last, up to a total size. Any thread may call it."""

    def __init__(self, most: int, size_of: Callable[[T], int]) -> None:
        self._most, self._size_of = most, size_of
        self._kept: OrderedDict[CacheKey, T] = OrderedDict()  # least recent first
        self._size = 0
        self._lock = threading.Lock()

    def find(self, key: CacheKey) -> T | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def keep(self, key: CacheKey, value: T) -> None:
        with self._lock:
            if key not in self._kept:
                self._kept[key] = value
                self._size += self._size_of(value)
            while self._size > self._most:
                self._size -= self._size_of(self._kept.popitem(last=False)[1])
