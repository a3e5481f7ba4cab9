"""Decide each step. Plain data in, plain data out: no sockets, clocks or tensors.

The oldest sequence is served first and preempted last, and one always fits alone, so none can starve.
"""

from collections import deque

from candelabra.comm.messages import NOT_FINITE, SAMPLE, Advance, Capacity, Step, StepResult
from candelabra.limits import NULL, PAGE
from candelabra.runtime.prefix_cache import PrefixCache
from candelabra.runtime.request import Output, Request
from candelabra.runtime.sequence import Sequence

DEPTH = 2  # steps in flight: the next is queued while one runs


class Scheduler:
    def __init__(self, capacity: Capacity, prefix_cache: bool = True) -> None:
        self.capacity = capacity
        self.cache = PrefixCache(capacity.pages, capacity.slots)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._caching = prefix_cache
        self._rows = list(range(capacity.max_num_seqs, 0, -1))
        self._in_flight: deque[list[tuple[Sequence, Advance]]] = deque()
        self._next = Step(1, [], [], [], [])

    def add(self, request: Request) -> Sequence:
        self.waiting.append(Sequence(request, self.capacity.max_model_len))
        return self.waiting[-1]

    def end(self, seq: Sequence, resumable: bool = False) -> None:
        """Finish or abort. What is still in flight for the sequence will be dropped."""
        if seq.done:
            return
        seq.done = True
        if seq.row == NULL:
            self.waiting.remove(seq)
        else:
            self._stop(seq, resumable)

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can be done before a result comes back."""
        if len(self._in_flight) == DEPTH:
            return None
        work: list[tuple[Sequence, Advance]] = []
        budget, index = self.capacity.max_num_batched_tokens, 0
        while index < len(self.running) or (budget and self._admit()):
            seq, index = self.running[index], index + 1
            count = min(
                seq.wanted(), budget - (len(self.running) - index)
            )  # a token is kept for each later one
            if count and self._grow(seq, seq.computed + count):
                work.append((seq, seq.advance(count)))
                budget -= count
        if not work:
            return None
        work.sort(key=lambda item: len(item[1].tokens))
        step, self._next = self._next, Step(self._next.number + 1, [], [], [], [])
        step.advances = [advance for _, advance in work]
        self._in_flight.append(work)
        for seq, _ in work:
            self._publish(seq)
            if seq.computed in seq.marks and self.cache.spare_slots:
                slot = self.cache.take_slot()
                self._next.slot_copies.append((seq.slot, slot))
                self.cache.keep_snapshot(slot, seq.pages, seq.tokens, seq.computed)
        return step

    def complete(self, result: StepResult) -> list[tuple[Sequence, Output]]:
        """Take in the result of the oldest step in flight."""
        asked = [(seq, target) for seq, advance in self._in_flight.popleft() for target in advance.targets]
        outputs = []
        for (seq, target), token, logprobs in zip(asked, result.tokens, result.logprobs, strict=True):
            if seq.done:
                continue
            if token == NOT_FINITE:
                self.end(seq)
                self.cache.forget()  # the sequence may have published NaN
                outputs.append(
                    (seq, Output(token=0, finish="error", error="the model's logits are not finite"))
                )
            elif target == SAMPLE:
                output = seq.append(token, logprobs)
                outputs.append((seq, output))
                if output.finish:
                    self.end(seq, resumable=output.finish == "stop")
            elif logprobs:
                seq.prompt_logprobs.append(logprobs)
        return outputs

    def _admit(self) -> bool:
        if not self.waiting or not self._rows or self.waiting[0].unseen:
            return False
        seq, cache = self.waiting[0], self.cache
        hit = cache.find(seq.tokens, seq.reusable)
        whole = hit.pages[: hit.length // PAGE]
        needed = -(-len(seq.tokens) // PAGE) - sum(page.holders > 0 for page in whole)
        if needed + len(self.running) > cache.spare_pages:  # those running will soon want a page each
            return False

        self.running.append(self.waiting.popleft())
        cache.hold(whole)
        seq.row, seq.pages, seq.synced = self._rows.pop(), whole, 0
        seq.computed, seq.published = hit.length, len(whole) * PAGE
        if seq.cached is None:
            seq.cached = hit.length
        if self.capacity.slots:
            if hit.slot:
                cache.touch_snapshot(hit.slot)
            seq.slot = cache.take_slot()
            if hit.slot and hit.slot != seq.slot:
                self._next.slot_copies.append((hit.slot, seq.slot))
            if self._caching:
                seq.place_marks(hit.shared)
        self._grow(seq, len(seq.tokens))
        if hit.length % PAGE:
            self._next.page_copies.append((hit.pages[-1].id, seq.pages[hit.length // PAGE].id))
        self._next.admits.append(seq.admission())
        return True

    def _grow(self, seq: Sequence, length: int) -> bool:
        """Find pages for this length, at the cost of younger sequences if need be."""
        while len(seq.pages) * PAGE < length:
            if self.cache.spare_pages:
                seq.pages.append(self.cache.take_page())
            elif self.running[-1] is seq:
                return False
            else:
                self.waiting.appendleft(self.running[-1])
                self._stop(self.running[-1], resumable=True)
                self.preemptions += 1
        return True

    def _stop(self, seq: Sequence, resumable: bool) -> None:
        self._publish(seq)
        if seq.slot and resumable and 0 < seq.published == seq.computed:
            self.cache.keep_snapshot(seq.slot, seq.pages, seq.tokens, seq.computed)
        elif seq.slot:
            self.cache.release_slot(seq.slot)
        self.cache.release(seq.pages)
        self.running.remove(seq)
        self._rows.append(seq.row)
        seq.row, seq.slot, seq.pages = NULL, NULL, []

    def _publish(self, seq: Sequence) -> None:
        length = min(seq.computed, len(seq.tokens)) if self._caching else 0
        while seq.published < length:
            index = seq.published // PAGE
            seq.published = min(length, (index + 1) * PAGE)
            page = self.cache.publish(seq.pages, index, tuple(seq.tokens[index * PAGE : seq.published]))
            if page is not seq.pages[index]:
                seq.pages[index], seq.synced = page, min(seq.synced, index)
