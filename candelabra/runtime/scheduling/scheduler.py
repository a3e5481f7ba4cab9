"""Decide each step. Plain data in, plain data out: no sockets, clocks or tensors.

The oldest sequence is served first and preempted last, and one always fits alone, so none can starve.
"""

from collections import deque
from itertools import islice
from typing import NamedTuple

from candelabra.arithmetic import ceil_div
from candelabra.comm.messages import NOT_FINITE, SAMPLE, Advance, Capacity, Step, StepResult
from candelabra.limits import NULL, PAGE
from candelabra.runtime.request import Output, Request
from candelabra.runtime.scheduling.draft_cost import Prices
from candelabra.runtime.scheduling.image_turns import ImageTurns
from candelabra.runtime.scheduling.prefix_cache import Hit, Page, PrefixCache, common_length
from candelabra.runtime.scheduling.sequence import Sequence

DEPTH = 2  # steps in flight: the next is queued while one runs
NEIGHBOURS = 8  # earlier prompts that a new one is compared with


class Sent(NamedTuple):
    """A sequence's share of a step that is in flight."""

    seq: Sequence
    advance: Advance
    last_page: Page | None  # the last full one that the step reads and that others can find


class Scheduler:
    def __init__(self, capacity: Capacity, prefix_cache: bool = True, drafts: int = 0) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self.prices = Prices()
        self._caching, self._drafts = prefix_cache, drafts
        self._in_flight: deque[list[Sent]] = deque()
        self.resize(capacity)

    def rewind(self) -> list[Sequence]:
        """The ranks have failed: all sequences wait for `resize`. Returns those found to be the cause.

        A GPU's faults surface late, so every unfinished step is under suspicion.
        """
        suspects = {sent.seq for work in self._in_flight for sent in work}
        for seq in suspects:
            seq.accuse(alone=len(suspects) == 1)
        self.waiting.extendleft(reversed(self.running))
        self.running.clear()
        self._in_flight.clear()
        for seq in self.waiting:
            seq.rewind()
        return [seq for seq in suspects if seq.convictions > 1 and not seq.done]

    def resize(self, capacity: Capacity) -> list[Sequence]:
        """Begin on new ranks. Returns the waiting sequences that are too long for them."""
        self.capacity = capacity
        self.cache = PrefixCache(capacity.pages, capacity.slots)
        self._rows = list(range(capacity.max_num_seqs, 0, -1))
        self._next, self._image_turns = Step(1, [], [], [], []), ImageTurns()
        for seq in self.waiting:
            seq.limit = min(seq.limit, capacity.max_model_len)
        return [seq for seq in self.waiting if len(seq.tokens) >= seq.limit]

    def add(self, request: Request) -> Sequence:
        seq = Sequence(request, self.capacity.max_model_len)
        if self._caching:
            self._find_leader(seq)
        self.waiting.append(seq)
        return seq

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
        work = self._try_suspect()
        if work is None:
            work = self._share_step()
        if not work:
            return None
        work.sort(key=lambda item: len(item[1].tokens))
        step, self._next = self._next, Step(self._next.number + 1, [], [], [], [])
        step.advances = [advance for _, advance in work]
        step.price = self.prices.quote(len(work))
        for seq, _ in work:
            if seq.replying and seq.computed - seq.published <= PAGE:
                continue  # a reply is published a page at a time, and the rest when it stops
            self._publish(seq)
            if seq.computed in seq.marks and self.cache.spare_slots:
                slot = self.cache.take_slot()
                self._next.slot_copies.append((seq.slot, slot))
                self.cache.keep_snapshot(slot, seq.pages, seq.tokens, seq.computed)
        self._in_flight.append([Sent(seq, advance, seq.last_shared_page) for seq, advance in work])
        return step

    def complete(self, result: StepResult) -> list[tuple[Sequence, Output]]:
        """Take in the result of the oldest step in flight."""
        self.prices.observe(result)
        outputs, end = [], 0
        work = zip(self._in_flight.popleft(), result.drafted, result.accepted, strict=True)
        for (seq, advance, last_page), drafted, accepted in work:
            start, end = end, end + len(advance.targets) + accepted
            if seq.done:
                continue
            tokens, error = result.tokens[start:end], result.errors.get(advance.row)
            if NOT_FINITE in tokens:
                error = error or "the model's logits are not finite"
            if error:
                self.end(seq)
                if NOT_FINITE in tokens:
                    self.cache.forget(seq.tokens)
                outputs.append((seq, Output(token=0, finish="error", error=error)))
                continue
            if tokens:
                self.cache.mark_finite(last_page)
            sampled = start + len(advance.targets)
            if advance.targets[-1:] == [SAMPLE]:
                seq.settle(advance.drafts, drafted, accepted)
                sampled -= 1
            seq.prompt_logprobs += filter(None, result.logprobs[start:sampled])
            for index in range(sampled, end):
                output = seq.append(result.tokens[index], result.logprobs[index])
                outputs.append((seq, output))
                if output.finish:
                    self.end(seq, resumable=output.finish == "stop")
                    break
        return outputs

    def _share_step(self) -> list[tuple[Sequence, Advance]]:
        work = []
        self._image_turns.begin_step()
        budget, index = self.capacity.max_num_batched_tokens, 0
        while index < len(self.running) or (
            budget and self.waiting and not self.waiting[0].suspect and self._admit()
        ):
            seq, index = self.running[index], index + 1
            later = len(self.running) - index  # a token is kept for each of them
            count = min(seq.wanted(), budget - later)
            if advance := self._advance(
                seq, self._image_turns.allow(seq, count) if seq.request.images else count
            ):
                work.append((seq, advance))
                budget -= len(advance.tokens)
        return work

    def _try_suspect(self) -> list[tuple[Sequence, Advance]] | None:
        """A suspect has the ranks to itself until it is past the place of the fault. None if none can run."""
        if not (self.running and self.running[-1].suspect):
            if not (self.waiting and self.waiting[0].suspect):
                return None
            if self._in_flight:
                return []
            if not self._admit():
                return None
        seq = self.running[-1]
        if advance := self._advance(seq, min(seq.wanted(), self.capacity.max_num_batched_tokens)):
            return [(seq, advance)]
        if self._in_flight:
            return []
        self._preempt()  # it needs a page that only the others can free
        return None

    def _advance(self, seq: Sequence, count: int) -> Advance | None:
        if count and self._grow(seq, seq.computed + seq.slack + count):
            if seq.request.images:
                self._next.image_chunks += self._image_turns.image_chunks(seq, count)
            return seq.advance(count, self._allow_drafts(seq, count))
        return None

    def _find_leader(self, seq: Sequence) -> None:
        """Prompts that arrive together are not in the cache yet. One computes what they share."""
        earlier = [*islice(reversed(self.waiting), NEIGHBOURS), *self.running[-NEIGHBOURS:]]
        best = PAGE - 1
        for other in earlier:
            if best < len(other.request.prompt) > other.published:
                shared = min(common_length(seq.tokens, other.tokens), len(other.request.prompt), seq.reusable)
                if shared >= best and shared > other.published:
                    seq.leader, best = (other, shared), shared
        if seq.leader and self.capacity.slots:
            seq.leader[0].guess_mark(best)

    def _allow_drafts(self, seq: Sequence, count: int) -> int:
        """Pages must hold this step's drafts and the next one's, and nobody is preempted for them."""
        if not self._drafts or not seq.samples_after(count):
            return 0
        end = seq.computed + seq.slack + count
        if end + 2 * self._drafts <= min(seq.limit, len(seq.pages) * PAGE):
            return self._drafts
        room = min(seq.limit, (len(seq.pages) + max(0, self.cache.spare_pages - len(self.running))) * PAGE)
        drafts = min(self._drafts, (room - end) // 2)
        self._grow(seq, end + 2 * drafts)
        return drafts

    def _admit(self) -> bool:
        if not self._rows or self.waiting[0].unseen:
            return False
        seq, cache = self.waiting[0], self.cache
        if seq.leader and seq.leader[0].row != NULL and seq.leader[0].published < seq.leader[1]:
            return False
        seq.leader = None
        hit = cache.find(seq.tokens, seq.reusable)
        whole = hit.pages[: hit.length // PAGE]
        needed = ceil_div(len(seq.tokens), PAGE) - sum(page.holders > 0 for page in whole)
        if needed + len(self.running) > cache.spare_pages:  # those running will soon want a page each
            return False

        self.running.append(self.waiting.popleft())
        cache.hold(whole)
        seq.row, seq.pages, seq.synced = self._rows.pop(), whole, 0
        seq.computed, seq.published, seq.unfolded = hit.length, len(whole) * PAGE, 0
        if seq.cached is None:
            seq.cached, seq.miss = hit.length, _why_missed(seq, hit) if self._caching else "the cache is off"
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
                self._preempt()
        return True

    def _preempt(self) -> None:
        self.waiting.appendleft(self.running[-1])
        self._stop(self.running[-1], resumable=True)
        self.preemptions += 1

    def _stop(self, seq: Sequence, resumable: bool) -> None:
        self._publish(seq)
        if seq.slot and resumable and 0 < seq.published == seq.computed:
            self.cache.keep_snapshot(seq.slot, seq.pages, seq.tokens, seq.computed - seq.unfolded)
        elif seq.slot:
            self.cache.release_slot(seq.slot)
        self.cache.release(seq.pages)
        self.running.remove(seq)
        self._image_turns.leave(seq)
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


def _why_missed(seq: Sequence, hit: Hit) -> str:
    if hit.length == len(seq.tokens) - 1:
        return ""
    if seq.reusable < len(seq.tokens) - 1:
        return "logprobs of the prompt need all of it computed"
    if hit.length < hit.shared:
        return (
            f"{hit.shared} tokens match a cached prompt, but no recurrent state was kept after {hit.length}"
        )
    return f"no cached prompt goes on as this one does at token {hit.shared}"
