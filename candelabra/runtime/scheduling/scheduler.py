"""Decide each step. Plain data in, plain data out: no sockets, clocks or tensors."""

from collections import deque

from msgspec import Struct

from candelabra.comm.messages import NOT_FINITE, Advance, Capacity, Step, StepResult
from candelabra.limits import NULL
from candelabra.runtime.request import Output, Request
from candelabra.runtime.scheduling.blame import Blame
from candelabra.runtime.scheduling.cache_manager import CacheManager
from candelabra.runtime.scheduling.draft_cost import DraftCostModel
from candelabra.runtime.scheduling.image_turns import ImageTurns
from candelabra.runtime.scheduling.leaders import Leaders
from candelabra.runtime.scheduling.page import Page
from candelabra.runtime.scheduling.sequence import Sequence, SequenceStatus

MAX_STEPS_IN_FLIGHT = 2  # the next step is queued while one runs


class Scheduled(Struct):
    """What is remembered of an advance until its result comes back."""

    seq: Sequence
    advance: Advance
    last_shared_page: Page | None  # finite logits will show that no NaN lies in it, or before it


class Scheduler:
    """Keeps the waiting and the running sequences, and says by how many tokens each step advances them.

    Prefill chunks and decodes differ only in that number, and share a step. The oldest sequence is served
    first and preempted last, and one always fits alone, so none can starve.
    """

    _step: Step  # the next to be sent: it gathers admissions and copies until then

    def __init__(self, capacity: Capacity, prefix_cache: bool = True, drafts: int = 0) -> None:
        """`drafts` is the most that a sequence may have verified in one step."""
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self.draft_cost = DraftCostModel()
        self._caching, self._max_drafts = prefix_cache, drafts
        self._in_flight: deque[list[Scheduled]] = deque()  # for each step, oldest first
        self._blame, self._leaders = Blame(), Leaders()
        self.resize(capacity)

    def add(self, request: Request) -> Sequence:
        seq = Sequence(request, self.capacity.max_model_len)
        leader = self._leaders.choose(seq, self.waiting, self.running) if self._caching else None
        if leader and self.cache.uses_marks:
            leader.seq.suggest_mark(leader.num_shared_tokens)
        self.waiting.append(seq)
        return seq

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can be done before a result comes back."""
        if len(self._in_flight) == MAX_STEPS_IN_FLIGHT:
            return None
        advances = self._schedule_suspect()
        if advances is None:
            advances = self._schedule_all()
        if not advances:
            return None

        step, self._step = self._step, _empty_step(self._step.number + 1)
        advances.sort(key=lambda pair: len(pair[1].tokens))  # the kernels want single tokens first
        step.advances = [advance for _, advance in advances]
        step.draft_threshold = self.draft_cost.threshold(len(advances))
        for seq, _ in advances:
            self.cache.after_advance(seq, next_step=self._step)
        self._in_flight.append([Scheduled(seq, advance, seq.last_shared_page) for seq, advance in advances])
        return step

    def complete(self, result: StepResult) -> list[tuple[Sequence, Output]]:
        """Take in the result of the oldest step in flight."""
        self.draft_cost.observe(result)
        outputs: list[tuple[Sequence, Output]] = []
        end = 0
        counts = zip(self._in_flight.popleft(), result.drafted, result.accepted, strict=True)
        for scheduled, drafted, accepted in counts:
            seq, advance = scheduled.seq, scheduled.advance
            start, end = end, end + len(advance.targets) + accepted
            if seq.is_finished:
                continue
            tokens, logprobs = result.tokens[start:end], result.logprobs[start:end]
            error = result.errors.get(advance.row)
            if error or NOT_FINITE in tokens:
                outputs.append((seq, self._fail(seq, error, is_finite=NOT_FINITE not in tokens)))
                continue
            if tokens:
                self.cache.prefixes.mark_finite(scheduled.last_shared_page)
            scored = len(advance.targets)  # tokens of the prompt, which come before those sampled
            if advance.samples:
                seq.finish_sample(drafted, accepted)
                scored -= 1
            if scored:
                seq.prompt_logprobs += filter(None, logprobs[:scored])
            for index in range(scored, len(tokens)):
                output = seq.append(tokens[index], logprobs[index])
                outputs.append((seq, output))
                if output.finish:
                    self.end(seq, resumable=output.finish == "stop")
                    break
        return outputs

    def end(self, seq: Sequence, resumable: bool = False) -> None:
        """Finish or abort. What is still in flight for the sequence will be dropped."""
        if seq.status is SequenceStatus.WAITING:
            self.waiting.remove(seq)
        elif seq.status is SequenceStatus.RUNNING:
            self._stop_running(seq, resumable)
        seq.status = SequenceStatus.FINISHED
        self._blame.forget(seq)
        self._leaders.forget(seq)

    def rewind(self) -> list[Sequence]:
        """The ranks have failed: all sequences wait for `resize`. Returns those found to be the cause."""
        guilty = self._blame.accuse({each.seq for step in self._in_flight for each in step})
        self._in_flight.clear()
        self.waiting.extendleft(reversed(self.running))
        self.running.clear()
        for seq in self.waiting:
            seq.rewind()
            self._leaders.forget(seq)
        return guilty

    def resize(self, capacity: Capacity) -> list[Sequence]:
        """Begin on new ranks. Returns the waiting sequences that are too long for them."""
        self.capacity = capacity
        self.cache = CacheManager(capacity, self._caching)
        self._image_turns = ImageTurns()
        self._free_rows = list(range(capacity.max_num_seqs, 0, -1))
        self._step = _empty_step(1)
        for seq in self.waiting:
            seq.max_length = min(seq.max_length, capacity.max_model_len)
        return [seq for seq in self.waiting if len(seq.tokens) >= seq.max_length]

    def _schedule_all(self) -> list[tuple[Sequence, Advance]]:
        """Advance the running sequences from the oldest on, then admit more while the step has room."""
        advances = []
        budget = self.capacity.max_num_batched_tokens
        self._image_turns.begin_step()
        index = 0  # no `for`, as admission and preemption change the end of the list
        while index < len(self.running) or (budget and self._may_join() and self._admit()):
            seq = self.running[index]
            index += 1
            count = seq.num_wanted_tokens()
            if count > 1:  # a single token always has room
                count = self._chunk_size(seq, self._share_of_step(budget, len(self.running) - index))
            if seq.request.images:
                count = self._image_turns.allow(seq, count)
            if advance := self._advance(seq, count):
                advances.append((seq, advance))
                budget -= count
        return advances

    def _share_of_step(self, budget: int, num_later: int) -> int:
        """The prefill policy: how much of what is left of the step a sequence may take.

        First come, first served. One token is reserved for each later sequence, so that it can decode.
        """
        return budget - num_later

    def _chunk_size(self, seq: Sequence, share: int) -> int:
        count = min(seq.num_wanted_tokens(), share)
        return self.cache.limit_chunk(seq, count) if count > 1 else count

    def _may_join(self) -> bool:
        return bool(self.waiting) and not self._blame.is_suspect(self.waiting[0])

    def _schedule_suspect(self) -> list[tuple[Sequence, Advance]] | None:
        """A suspect has its steps to itself. Returns [] while it waits for them, and None if none can run."""
        if not (self.running and self._blame.is_suspect(self.running[-1])):
            if not self.waiting or self._may_join():
                return None
            if self._in_flight:
                return []
            if not self._admit():
                return None
        seq = self.running[-1]
        if advance := self._advance(seq, self._chunk_size(seq, self.capacity.max_num_batched_tokens)):
            return [(seq, advance)]
        if self._in_flight:
            return []
        self._preempt_youngest()  # the suspect itself: it needs a page that only the others can free
        return None

    def _admit(self) -> bool:
        """Let the first of the waiting sequences run, if it can."""
        seq = self.waiting[0]
        # One that was preempted waits for its last tokens, as the ranks must be told all of its reply.
        if not self._free_rows or seq.pending_samples or self._leaders.must_wait(seq):
            return False
        if not self.cache.allocate(seq, self._step, reserve=len(self.running)):  # each will soon want a page
            return False
        self.running.append(self.waiting.popleft())
        seq.status, seq.row = SequenceStatus.RUNNING, self._free_rows.pop()
        self._step.admits.append(seq.admission())
        return True

    def _advance(self, seq: Sequence, count: int) -> Advance | None:
        """Find pages for `count` more tokens, at the cost of younger sequences if need be."""
        if not count:
            return None
        end = seq.max_computed_tokens + count
        if seq.is_decoding and seq.has_pages_for(end + 2 * self._max_drafts):
            return seq.advance(count, self._max_drafts)  # as in most steps
        while not self.cache.grow(seq, end):
            if seq is self.running[-1]:
                return None
            self._preempt_youngest()
        if seq.request.images:
            self._step.image_chunks += self._image_turns.take(seq, count)
        drafts = self._reserve_drafts(seq, end) if self._max_drafts and seq.samples_after(count) else 0
        return seq.advance(count, drafts)

    def _reserve_drafts(self, seq: Sequence, end: int) -> int:
        """Pages must hold this step's drafts and the next one's, and nobody is preempted for them."""
        room = min(seq.max_length, self.cache.room(seq, reserve=len(self.running)))
        drafts = min(self._max_drafts, (room - end) // 2)
        self.cache.grow(seq, end + 2 * drafts)
        return drafts

    def _preempt_youngest(self) -> None:
        seq = self.running[-1]
        self._stop_running(seq, resumable=True)
        seq.status = SequenceStatus.WAITING
        self.waiting.appendleft(seq)
        self.preemptions += 1

    def _stop_running(self, seq: Sequence, resumable: bool) -> None:
        self.cache.free(seq, resumable)
        self._image_turns.leave(seq)
        self.running.remove(seq)
        self._free_rows.append(seq.row)
        seq.row = NULL

    def _fail(self, seq: Sequence, error: str | None, is_finite: bool) -> Output:
        self.end(seq)
        if not is_finite:
            self.cache.prefixes.forget(seq.tokens)
        return Output(token=0, finish="error", error=error or "the model's logits are not finite")


def _empty_step(number: int) -> Step:
    return Step(number, admits=[], page_copies=[], slot_copies=[], advances=[])
