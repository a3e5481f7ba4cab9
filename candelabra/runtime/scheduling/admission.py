"""Which sequences run: hand out the rows and the memory, and take them back from whoever has too much."""

from collections.abc import Iterable
from itertools import islice

from candelabra.comm.messages import Capacity, Step
from candelabra.limits import NULL
from candelabra.runtime.scheduling.cache_manager import CacheManager
from candelabra.runtime.scheduling.compiled_grammars import CompiledGrammars
from candelabra.runtime.scheduling.fair_queue import FairQueue, last_in_line, victims_for
from candelabra.runtime.scheduling.leaders import Leaders
from candelabra.runtime.scheduling.sequence import SHORT_PROMPT, Sequence, SequenceStatus


class Admission:
    """Moves sequences between waiting and running, in the order of the `FairQueue`.

    A sequence that finds no memory holds up its own key's line, except for short prompts, and no other key's.
    So that it cannot starve, one such sequence has a claim: it may preempt those that have passed it.
    """

    def __init__(self, caching: bool) -> None:
        self.waiting = FairQueue()
        self.running: list[Sequence] = []  # in the order of their admission
        self.preemptions = 0
        self.has_had_company = False  # two jobs have run together, and the server has not been idle since
        self._caching, self._leaders = caching, Leaders()
        self._short: dict[Sequence, None] = {}  # short prompts that have never run
        self._claimant: Sequence | None = None
        self._passed: set[Sequence] = set()  # running, and admitted while it has had the claim
        self._is_settled = False  # the rows are all taken, and rightly so

    def resize(self, capacity: Capacity) -> None:
        """Begin on new ranks, with nothing running."""
        self.cache = CacheManager(capacity, self._caching)
        self.grammars = CompiledGrammars(self.waiting, capacity.max_num_seqs)
        self._free_rows = list(range(capacity.max_num_seqs, 0, -1))

    def add(self, seq: Sequence) -> None:
        if self.cache.uses_marks:
            self._leaders.mark_shared_prefix(seq, reversed(self.waiting), self.running)
        if len(seq.tokens) <= SHORT_PROMPT:
            self._short[seq] = None
        self.waiting.add(seq)
        self._is_settled = False

    def end(self, seq: Sequence, step: Step, resumable: bool) -> None:
        if seq.status is SequenceStatus.WAITING:
            self.waiting.remove(seq)
            self._stop_waiting(seq)
        elif seq.status is SequenceStatus.RUNNING:
            self._stop_running(seq, step, resumable)
            self.waiting.stop(seq, resumes=False)
        seq.status = SequenceStatus.FINISHED

    def rewind(self) -> None:
        """The ranks are gone, and all sequences wait."""
        for seq in self.running:
            self.waiting.stop(seq, resumes=True)
        self.running.clear()
        self._claimant, self._is_settled = None, False
        self._passed.clear()
        for seq in self.waiting:
            seq.rewind()

    def admit_all(self, step: Step) -> None:
        """Admit every sequence that has a right to run now."""
        if self._is_settled or not self.waiting:
            return
        self._is_settled = True  # until a sequence is found that waits for something else than a row
        blocked: set[Sequence] = set()  # for want of memory
        if self._claimant:
            self._admit_claimant(self._claimant, step)
        while self._admit_next(step, blocked):
            pass
        if blocked and not self._claimant:
            self._claimant = min(blocked, key=lambda seq: seq.arrival)
        if blocked:
            self._admit_short_prompts(step)
        if blocked or self._claimant:
            self._is_settled = False

    def admit(self, seq: Sequence, step: Step, victims: Iterable[Sequence] = ()) -> bool:
        """Let it run, if there is room for it once some of the `victims` are gone."""
        # Each running sequence will soon want another page.
        needed = self.cache.make_room(seq, victims, reserve=len(self.running))
        if needed is None:
            return False
        for victim in needed:
            self.preempt(victim, step)
        if not self._free_rows:
            if not (victim_for_row := self._victim_for_row(seq)):
                return False
            self.preempt(victim_for_row, step)
        self.cache.allocate(seq, step)
        self.waiting.start(seq)
        self._stop_waiting(seq)
        self.has_had_company = bool(self.running) and (self.has_had_company or self.running[0].job != seq.job)
        self.running.append(seq)
        if self._claimant:
            self._passed.add(seq)
        seq.start(row=self._free_rows.pop())
        step.admits.append(seq.admission())
        return True

    def grow(self, seq: Sequence, length: int, step: Step) -> bool:
        """Find pages for `length` tokens, at the cost of those behind it in line."""
        while not self.cache.grow(seq, length):
            if (last := last_in_line(self.running)) is seq:
                return False
            self.preempt(last, step)
        return True

    def preempt(self, seq: Sequence, step: Step) -> None:
        """What it has computed stays in the prefix cache for as long as that has room."""
        self._stop_running(seq, step, resumable=True)
        seq.status = SequenceStatus.WAITING
        self.waiting.stop(seq, resumes=True)
        self.preemptions += 1

    def _admit_next(self, step: Step, blocked: set[Sequence]) -> bool:
        for line in self.waiting.lines():
            for seq in line:
                if seq in blocked or not (self._free_rows or self._victim_for_row(seq)):
                    break
                if self.grammars.is_missing_for(seq):  # it soon has it, and so keeps its place in the line
                    self._is_settled = False
                    break
                if self._must_wait(seq):
                    self._is_settled = False
                elif self._admit_fairly(seq, step):
                    return True
                else:
                    blocked.add(seq)
                    break
        return False

    def _admit_short_prompts(self, step: Step) -> None:
        for seq in list(islice(self._short, len(self._free_rows))):
            if self.grammars.is_missing_for(seq) or self._must_wait(seq):
                continue
            if not self._admit_fairly(seq, step):
                return

    def _admit_fairly(self, seq: Sequence, step: Step) -> bool:
        return self.admit(seq, step, victims_for(seq, self.running, size=lambda each: len(each.tokens)))

    def _admit_claimant(self, seq: Sequence, step: Step) -> None:
        key, priority = seq.request.key, seq.request.priority
        victims = [
            other
            for other in reversed(self.running)
            if other in self._passed and (other.request.key != key or other.request.priority >= priority)
        ]
        self.admit(seq, step, victims)

    def _victim_for_row(self, seq: Sequence) -> Sequence | None:
        return next(victims_for(seq, self.running, size=lambda _: 1), None)

    def _must_wait(self, seq: Sequence) -> bool:
        # One that was preempted waits for its last tokens, as the ranks must be told all of its reply.
        return bool(seq.pending_samples) or (self._caching and self._leaders.must_wait(seq, self.running))

    def _stop_waiting(self, seq: Sequence) -> None:
        self._is_settled = False
        self._short.pop(seq, None)
        self._leaders.forget(seq)
        if seq is self._claimant:
            self._claimant = None
            self._passed.clear()

    def _stop_running(self, seq: Sequence, step: Step, resumable: bool) -> None:
        self._is_settled = False
        self.cache.free(seq, resumable)
        self.running.remove(seq)
        self._passed.discard(seq)
        step.admits = [admit for admit in step.admits if admit.row != seq.row]  # the ranks need never know
        self._free_rows.append(seq.row)
        seq.row = NULL
