"""Give sequences their KV pages and state slots, and leave what they computed in the prefix cache."""

from candelabra.arithmetic import ceil_div
from candelabra.comm.messages import Capacity, Step
from candelabra.limits import NULL, PAGE
from candelabra.runtime.scheduling.prefix_cache import Hit, PrefixCache
from candelabra.runtime.scheduling.sequence import Sequence


class CacheManager:
    """The scheduler's view of the ranks' cache memory: what other engines call the block manager.

    Copies that the ranks must make go into the `step` that a method is given.
    """

    def __init__(self, capacity: Capacity, caching: bool) -> None:
        self.prefixes = PrefixCache(capacity.pages, capacity.slots)
        self.uses_marks = caching and capacity.slots > 0
        self._capacity, self._caching = capacity, caching

    @property
    def usage(self) -> float:
        """The share of the pages that running sequences hold."""
        return 1 - self.prefixes.spare_pages / self._capacity.pages

    @property
    def slots_held(self) -> int:
        return self._capacity.slots - self.prefixes.spare_slots

    def allocate(self, seq: Sequence, step: Step, reserve: int) -> bool:
        """Start a sequence from its longest cached prefix, if that leaves `reserve` pages to spare."""
        prefixes = self.prefixes
        hit = prefixes.find(seq.tokens, seq.max_cached_tokens)
        full_pages = hit.pages[: hit.length // PAGE]
        needed = ceil_div(len(seq.tokens), PAGE) - sum(page.holders > 0 for page in full_pages)
        if needed + reserve > prefixes.spare_pages:
            return False

        prefixes.hold(full_pages)
        seq.pages, seq.num_synced_pages = full_pages, 0
        seq.num_computed_tokens, seq.num_published_tokens = hit.length, len(full_pages) * PAGE
        seq.state_lag = 0
        if seq.num_cached_tokens is None:
            seq.num_cached_tokens, seq.miss_reason = hit.length, self._miss_reason(seq, hit)
        if self.uses_marks:
            seq.place_marks(branch=hit.matched)
        if self._capacity.slots:
            self._allocate_slot(seq, hit, step)
        self.grow(seq, len(seq.tokens))
        if hit.length % PAGE:  # it will write to this page, so it needs a copy of its own
            step.page_copies.append((hit.pages[-1].id, seq.pages[hit.length // PAGE].id))
        return True

    def grow(self, seq: Sequence, length: int) -> bool:
        """Give it pages for `length` tokens. If they run out, it keeps those that it got."""
        while len(seq.pages) * PAGE < length:
            if not self.prefixes.spare_pages:
                return False
            seq.pages.append(self.prefixes.take_page())
        return True

    def room(self, seq: Sequence, reserve: int) -> int:
        """The length to which it could grow and leave `reserve` pages to spare."""
        return (len(seq.pages) + max(0, self.prefixes.spare_pages - reserve)) * PAGE

    def after_advance(self, seq: Sequence, next_step: Step) -> None:
        """A step that advances the sequence has been scheduled: let later steps find what it computes."""
        computed = seq.num_computed_tokens
        # A reply is past all marks. It is published a page at a time, and the rest when it stops.
        if computed <= len(seq.tokens) or computed - seq.num_published_tokens > PAGE:
            self._publish(seq)
            if computed in seq.marks and self.prefixes.spare_slots:
                slot = self.prefixes.take_slot()
                next_step.slot_copies.append((seq.slot, slot))
                self.prefixes.keep_snapshot(slot, seq.pages, seq.tokens, computed)

    def free(self, seq: Sequence, resumable: bool) -> None:
        """Take back its memory. If it is `resumable`, its recurrent state is worth keeping as a snapshot."""
        self._publish(seq)
        computed = seq.num_computed_tokens
        # Otherwise the state has taken in a token that is not known here.
        is_state_known = 0 < computed == seq.num_published_tokens
        if seq.slot and resumable and is_state_known:
            self.prefixes.keep_snapshot(seq.slot, seq.pages, seq.tokens, computed - seq.state_lag)
        elif seq.slot:
            self.prefixes.release_slot(seq.slot)
        self.prefixes.release(seq.pages)
        seq.slot, seq.pages = NULL, []

    def _allocate_slot(self, seq: Sequence, hit: Hit, step: Step) -> None:
        if hit.slot:
            self.prefixes.touch_snapshot(hit.slot)
        seq.slot = self.prefixes.take_slot()  # which may be the snapshot's own, if no other is left
        if hit.slot and hit.slot != seq.slot:
            step.slot_copies.append((hit.slot, seq.slot))

    def _publish(self, seq: Sequence) -> None:
        length = min(seq.num_computed_tokens, len(seq.tokens)) if self._caching else 0
        while seq.num_published_tokens < length:
            index = seq.num_published_tokens // PAGE
            end = seq.num_published_tokens = min(length, (index + 1) * PAGE)
            page = self.prefixes.publish(seq.pages, index, tuple(seq.tokens[index * PAGE : end]))
            if page is not seq.pages[index]:  # the cache had the same page already
                seq.pages[index] = page
                seq.num_synced_pages = min(seq.num_synced_pages, index)

    def _miss_reason(self, seq: Sequence, hit: Hit) -> str:
        if not self._caching:
            return "the cache is off"
        if hit.length == len(seq.tokens) - 1:
            return ""
        if seq.max_cached_tokens < len(seq.tokens) - 1:
            return "logprobs of the prompt need all of it computed"
        if hit.length < hit.matched:
            lacking = "no recurrent state was kept"
            return f"{hit.matched} tokens match a cached prompt, but {lacking} after {hit.length}"
        return f"no cached prompt goes on as this one does at token {hit.matched}"
