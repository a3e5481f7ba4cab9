"""Which running sequence gives way, when rows or memory are short."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property

from candelabra.runtime.scheduling.sequence import Sequence

Size = Callable[[Sequence], int]  # how much of a scarce resource a sequence takes


class Holdings:
    """How much of one resource each key's running sequences hold. It is asked for many waiting ones."""

    def __init__(self, running: list[Sequence], size: Size) -> None:
        self._running, self._size = running.copy(), size

    def victims_for(self, seq: Sequence) -> Iterator[Sequence]:
        """Those that must give way to a waiting sequence, in order, if each before has done so.

        A key or a job gives one up only if it is then left with as much as the other will have. So the two
        never take it back and forth.
        """
        left = self
        while victim := left._victim_in_another_key(seq) or left._victim_in_its_key(seq):
            yield victim
            left = Holdings([other for other in left._running if other is not victim], self._size)

    @cached_property
    def _keys(self) -> dict[bytes, list[Sequence]]:
        return _by_key(self._running)

    @cached_property
    def _richest(self) -> tuple[Sequence, int]:
        """The last sequence of the key that holds most, and what that key would hold without it."""
        own = max(self._keys.values(), key=self._total)
        last = _last_of_key(own)
        return last, self._total(own) - self._size(last)

    def _victim_in_another_key(self, seq: Sequence) -> Sequence | None:
        if not self._running:
            return None
        victim, rest = self._richest  # if that is its own key, the rest is too little
        return victim if rest >= self._total([*self._keys.get(seq.request.key, []), seq]) else None

    def _victim_in_its_key(self, seq: Sequence) -> Sequence | None:
        if not (own := self._keys.get(seq.request.key)):
            return None
        victim = _last_of_key(own)
        if victim.request.priority != seq.request.priority:
            return victim if victim.request.priority > seq.request.priority else None
        theirs, ours = ([other for other in own if other.job == each.job] for each in (victim, seq))
        return victim if self._total(theirs) - self._size(victim) >= self._total([*ours, seq]) else None

    def _total(self, sequences: list[Sequence]) -> int:
        return sum(map(self._size, sequences))


def last_in_line(running: list[Sequence]) -> Sequence:
    """The one to preempt when memory runs out: the last of the key that has the most rows.

    Priorities aside, that is never the oldest of several. So one sequence always gets to its end.
    """
    keys = _by_key(running).values()
    return _last_of_key(max(keys, key=lambda own: (len(own), min(seq.arrival for seq in own))))


def _last_of_key(own: list[Sequence]) -> Sequence:
    """Of its least urgent sequences, the youngest of the job that has the most rows."""
    rows = Counter([seq.job for seq in own])
    return max(own, key=lambda seq: (seq.request.priority, rows[seq.job], seq.arrival))


def _by_key(sequences: list[Sequence]) -> dict[bytes, list[Sequence]]:
    keys: dict[bytes, list[Sequence]] = {}
    for seq in sequences:
        keys.setdefault(seq.request.key, []).append(seq)
    return keys
