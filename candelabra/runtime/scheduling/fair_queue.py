"""Whose turn it is: among API keys, then within a key by priority, then among its jobs.

A job is one HTTP request, and each of its choices is a sequence. At both levels the next to run is whoever
has the fewest rows, and among equals whoever has waited longest for a turn.
"""

from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from candelabra.runtime.scheduling.sequence import Sequence

Size = Callable[[Sequence], int]  # how much of a scarce resource a sequence takes


@dataclass(eq=False, slots=True)
class Job:
    priority: int
    turn: int  # when it came, or last began or finished a sequence
    rows: int = 0
    waiting: deque[Sequence] = field(default_factory=deque)


@dataclass(eq=False, slots=True)
class Key:
    turn: int
    rows: int = 0
    line: list[Job] = field(default_factory=list)  # its jobs that have a sequence waiting, in their order


place_of_job = attrgetter("priority", "rows", "turn")
place_of_key = attrgetter("rows", "turn")


class FairQueue:
    """The waiting sequences, and how many rows each key and each job has."""

    def __init__(self) -> None:
        self.changes = 0  # so far
        self._keys: dict[bytes, Key] = {}  # both hold only those that have a sequence waiting or running
        self._jobs: dict[tuple[bytes, int, int], Job] = {}
        self._waiting: dict[Sequence, None] = {}
        self._clock = count(1)

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._waiting)

    def __reversed__(self) -> Iterator[Sequence]:
        return reversed(self._waiting)

    def add(self, seq: Sequence) -> None:
        seq.arrival = next(self._clock)
        self._keys.setdefault(seq.request.key, Key(seq.arrival))
        self._jobs.setdefault(seq.job, Job(seq.request.priority, seq.arrival))
        key, job = self._take_out(seq)
        job.waiting.append(seq)
        self._waiting[seq] = None
        self._put_back(seq, key, job)

    def remove(self, seq: Sequence) -> None:
        """A waiting sequence has ended."""
        key, job = self._take_out(seq)
        job.waiting.remove(seq)
        del self._waiting[seq]
        self._put_back(seq, key, job)

    def start(self, seq: Sequence) -> None:
        """A waiting sequence has got a row."""
        key, job = self._take_out(seq)
        job.waiting.remove(seq)
        del self._waiting[seq]
        key.rows, job.rows = key.rows + 1, job.rows + 1
        key.turn = job.turn = next(self._clock)
        self._put_back(seq, key, job)

    def stop(self, seq: Sequence, resumes: bool) -> None:
        """A running sequence has given up its row. If it `resumes`, it goes before later arrivals."""
        key, job = self._take_out(seq)
        key.rows, job.rows = key.rows - 1, job.rows - 1
        if resumes:
            insort(job.waiting, seq, key=attrgetter("arrival"))
            job.turn = seq.arrival
            self._waiting[seq] = None
        else:
            key.turn = job.turn = next(self._clock)
        self._put_back(seq, key, job)

    def lines(self) -> list[Iterator[Sequence]]:
        """For each key in its order, the next sequence of each of its jobs. Any change voids them."""
        keys = sorted((key for key in self._keys.values() if key.line), key=place_of_key)
        return [(job.waiting[0] for job in key.line) for key in keys]

    def _take_out(self, seq: Sequence) -> tuple[Key, Job]:
        """A job leaves the line while it changes, as that moves its place."""
        key, job = self._keys[seq.request.key], self._jobs[seq.job]
        if job.waiting:
            del key.line[bisect_left(key.line, place_of_job(job), key=place_of_job)]
        return key, job

    def _put_back(self, seq: Sequence, key: Key, job: Job) -> None:
        self.changes += 1
        if job.waiting:
            insort(key.line, job, key=place_of_job)
        elif not job.rows:
            del self._jobs[seq.job]
            if not key.rows and not key.line:
                del self._keys[seq.request.key]


def last_in_line(running: list[Sequence]) -> Sequence:
    """The one to preempt when memory runs out: the last of the key that has the most rows.

    Priorities aside, that is never the oldest of several. So one sequence always gets to its end.
    """
    keys = _by_key(running).values()
    return _last_of_key(max(keys, key=lambda own: (len(own), min(seq.arrival for seq in own))))


def victims_for(seq: Sequence, running: list[Sequence], size: Size) -> Iterator[Sequence]:
    """The running sequences that must give way to a waiting one, in order, if each before has done so.

    A key or a job gives one up only if it is then left with as much as the other will have. So the two never
    take it back and forth.
    """
    running = list(running)
    while victim := _victim_in_another_key(seq, running, size) or _victim_in_its_key(seq, running, size):
        running.remove(victim)
        yield victim


def _victim_in_another_key(seq: Sequence, running: list[Sequence], size: Size) -> Sequence | None:
    keys = _by_key(running)
    own = keys.pop(seq.request.key, [])
    if not keys:
        return None
    richest = max(keys.values(), key=lambda held: sum(map(size, held)))
    victim = _last_of_key(richest)
    return victim if _can_spare(richest, victim, [*own, seq], size) else None


def _victim_in_its_key(seq: Sequence, running: list[Sequence], size: Size) -> Sequence | None:
    own = [other for other in running if other.request.key == seq.request.key]
    if not own:
        return None
    victim = _last_of_key(own)
    if victim.request.priority != seq.request.priority:
        return victim if victim.request.priority > seq.request.priority else None
    theirs, ours = ([other for other in own if other.job == each.job] for each in (victim, seq))
    return victim if _can_spare(theirs, victim, [*ours, seq], size) else None


def _can_spare(held: list[Sequence], victim: Sequence, wanted: list[Sequence], size: Size) -> bool:
    return sum(map(size, held)) - size(victim) >= sum(map(size, wanted))


def _last_of_key(own: list[Sequence]) -> Sequence:
    """Of its least urgent sequences, the youngest of the job that has the most rows."""
    rows = Counter([seq.job for seq in own])
    return max(own, key=lambda seq: (seq.request.priority, rows[seq.job], seq.arrival))


def _by_key(sequences: list[Sequence]) -> dict[bytes, list[Sequence]]:
    keys: dict[bytes, list[Sequence]] = {}
    for seq in sequences:
        keys.setdefault(seq.request.key, []).append(seq)
    return keys
