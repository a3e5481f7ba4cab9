"""Let prompts that arrive together, and begin alike, compute what they share once."""

from collections import deque
from itertools import islice
from typing import NamedTuple

from candelabra.limits import PAGE
from candelabra.runtime.scheduling.page import common_length
from candelabra.runtime.scheduling.sequence import Sequence, SequenceStatus

NEIGHBOURS = 8  # a new prompt is compared with this many of the last waiting ones, and of the running ones
LEAST_SHARED = PAGE - 1  # fewer tokens are not worth waiting for


class Leader(NamedTuple):
    seq: Sequence
    num_shared_tokens: int


class Leaders:
    """A new sequence's leader is an earlier one that has yet to compute a prefix that both have.

    The new one waits until that prefix is in the cache, and then gets it as an ordinary hit.
    """

    def __init__(self) -> None:
        self._leaders: dict[Sequence, Leader] = {}  # by follower

    def choose(self, seq: Sequence, waiting: deque[Sequence], running: list[Sequence]) -> Leader | None:
        """The neighbour that shares most with this new sequence."""
        best = LEAST_SHARED
        for other in [*islice(reversed(waiting), NEIGHBOURS), *running[-NEIGHBOURS:]]:
            prompt_length = len(other.request.prompt)
            if prompt_length <= max(best, other.num_published_tokens):
                continue
            shared = min(common_length(seq.tokens, other.tokens), prompt_length, seq.max_cached_tokens)
            if shared >= best and shared > other.num_published_tokens:
                self._leaders[seq], best = Leader(other, shared), shared
        return self._leaders.get(seq)

    def must_wait(self, seq: Sequence) -> bool:
        """Whether its leader is still at work. Once it is not, the sequence follows it no more."""
        if seq in self._leaders:
            leader, shared = self._leaders[seq]
            if leader.status is SequenceStatus.RUNNING and leader.num_published_tokens < shared:
                return True
            del self._leaders[seq]
        return False

    def forget(self, seq: Sequence) -> None:
        self._leaders.pop(seq, None)
