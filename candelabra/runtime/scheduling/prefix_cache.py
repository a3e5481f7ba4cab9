"""Who holds which KV page and state slot, and which prefixes can be resumed from them.

The ranks run steps and copies in order. So memory can be handed on as soon as its last use is scheduled, and
a page counts as written as soon as the step that writes it is.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import log2
from operator import attrgetter

from candelabra.arithmetic import ceil_div
from candelabra.limits import PAGE

Tokens = tuple[int, ...]
by_tokens = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Page:
    """A node of the tree of prefixes. Only a full page has children or more than one holder."""

    id: int
    tokens: Tokens = ()
    parent: "Page | None" = None  # None until it is published
    children: list["Page"] = field(default_factory=list)  # sorted by their tokens
    snapshots: dict[Tokens, int] = field(default_factory=dict)  # slots, by how far past the page they are
    holders: int = 0
    finite: bool = False  # finite logits were computed from it, so it holds no NaN

    def nearest_child(self, tokens: Tokens) -> tuple["Page | None", int]:
        """The child that agrees longest with these tokens, and for how many. It sorts next to them."""
        index = bisect_left(self.children, tokens, key=by_tokens)
        near = [
            (child, common_length(child.tokens, tokens))
            for child in self.children[max(0, index - 1) : index + 1]
        ]
        return max(near, key=lambda pair: pair[1], default=(None, 0))


@dataclass(slots=True)
class Snapshot:
    """A slot that holds the recurrent state after a prefix."""

    page: Page  # the last full one of the prefix
    tail: Tokens  # the rest of it
    bonus: float  # added to `last_used` when one is chosen for eviction
    last_used: int  # by a clock that counts the snapshots taken


@dataclass(frozen=True)
class Hit:
    """What the cache has of a prompt."""

    length: int  # tokens that need not be computed
    pages: list[Page]  # that hold them; a last one that is only partly wanted must be copied
    slot: int | None  # with the recurrent state after them
    matched: int  # tokens that agree with a cached prompt; above `length` if it cannot resume there


class PrefixCache:
    """The pages as a tree of prefixes, with the snapshots of recurrent state that hang on it.

    A page or a slot is free, held by running sequences, or idle: there to be found, until its memory is
    needed. Free and idle ones are spare.
    """

    def __init__(self, pages: int, slots: int) -> None:
        self._root = Page(0)
        self._free_pages = list(range(pages, 0, -1))
        self._free_slots = list(range(slots, 0, -1))
        self._slots, self._clock = slots, 0
        # Least recently used first. A child is never used later than its parent, so the first is a leaf.
        self._idle: OrderedDict[Page, None] = OrderedDict()
        self._snapshots: dict[int, Snapshot] = {}

    @property
    def spare_pages(self) -> int:
        return len(self._free_pages) + len(self._idle)

    @property
    def spare_slots(self) -> int:
        return len(self._free_slots) + len(self._snapshots)

    def find(self, tokens: Sequence[int], limit: int) -> Hit:
        """The longest prefix of tokens[:limit] to resume from."""
        path, matched = [self._root], 0
        while matched == (len(path) - 1) * PAGE:
            child, common = path[-1].nearest_child(tuple(tokens[matched : min(limit, matched + PAGE)]))
            if child is None or not common:
                break
            path.append(child)
            matched += common
        length, slot = self._last_snapshot(path, tokens, matched) if self._slots else (matched, None)
        return Hit(length, path[1 : 1 + ceil_div(length, PAGE)], slot, matched)

    def hold(self, pages: list[Page]) -> None:
        for page in pages:
            page.holders += 1
            self._idle.pop(page, None)

    def release(self, pages: list[Page]) -> None:
        for page in reversed(pages):
            page.holders -= 1
            if page.holders:
                continue
            if page.parent:
                self._idle[page] = None
            else:
                self._free_pages.append(page.id)

    def take_page(self) -> Page:
        if self._free_pages:
            return Page(self._free_pages.pop(), holders=1)
        evicted, _ = self._idle.popitem(last=False)
        _unlink(evicted)
        for slot in evicted.snapshots.values():
            self._drop_snapshot(slot)
        return Page(evicted.id, holders=1)

    def publish(self, pages: list[Page], index: int, tokens: Tokens) -> Page:
        """Let others find that pages[index] begins with these tokens. Returns the page to hold from now on:
        another one, if the tree has the same full page already."""
        page, parent = pages[index], pages[index - 1] if index else self._root
        _unlink(page)
        twin, common = parent.nearest_child(tokens)
        if twin and common == PAGE:
            self.hold([twin])
            self.release([page])
            return twin
        page.tokens, page.parent = tokens, parent
        insort(parent.children, page, key=by_tokens)
        return page

    def take_slot(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        slot, evicted = min(self._snapshots.items(), key=lambda item: item[1].last_used + item[1].bonus)
        del self._snapshots[slot]
        del evicted.page.snapshots[evicted.tail]
        return slot

    def release_slot(self, slot: int) -> None:
        self._free_slots.append(slot)

    def touch_snapshot(self, slot: int) -> None:
        self._snapshots[slot].last_used = self._clock

    def keep_snapshot(self, slot: int, pages: list[Page], tokens: Sequence[int], length: int) -> None:
        """Take over a slot that holds the state after tokens[:length], whose pages are published."""
        full = length // PAGE
        page = pages[full - 1] if full else self._root
        tail = tuple(tokens[full * PAGE : length])
        if tail in page.snapshots:
            self._drop_snapshot(page.snapshots[tail])
        page.snapshots[tail] = slot
        # Longer prefixes are kept longer, because they cost more to compute again. So short side requests
        # evict each other before they evict a long conversation.
        self._clock += 1
        self._snapshots[slot] = Snapshot(page, tail, self._slots * log2(length), self._clock)

    def mark_finite(self, page: Page | None) -> None:
        """Finite logits have been computed from this full page, and so from those before it."""
        while page and not page.finite:
            page.finite = True
            page = page.parent

    def forget(self, tokens: Sequence[int]) -> None:
        """These tokens gave logits that were not finite. What may hold their NaN will not be found again.

        NaN spreads to earlier tokens of its chunk, so it could fail a request that only starts alike. Pages
        known to be finite stay, as do all other branches. The memory of the rest comes back as it ages.
        """
        page, start = self._root, 0
        while True:
            child, common = page.nearest_child(tuple(tokens[start : start + PAGE]))
            if not (child and common == PAGE and child.finite):
                break
            page, start = child, start + PAGE
        rest = tuple(tokens[start : start + PAGE])
        # A page that agrees only in part may have been copied from, so it is under suspicion too.
        for child in [child for child in page.children if child.tokens[:1] == rest[:1] and not child.finite]:
            _unlink(child)
            child.parent = Page(0, children=[child])  # a root of its own, which no search starts from
        for tail in [tail for tail in page.snapshots if tail and tail == rest[: len(tail)]]:
            self._drop_snapshot(page.snapshots.pop(tail))

    def _drop_snapshot(self, slot: int) -> None:
        del self._snapshots[slot]
        self._free_slots.append(slot)

    @staticmethod
    def _last_snapshot(path: list[Page], tokens: Sequence[int], matched: int) -> tuple[int, int | None]:
        for depth in range(matched // PAGE, -1, -1):
            start, snapshots = depth * PAGE, path[depth].snapshots
            for end in range(min(matched, start + PAGE - 1), start - 1, -1) if snapshots else ():
                if (tail := tuple(tokens[start:end])) in snapshots:
                    return end, snapshots[tail]
        return 0, None


def _unlink(page: Page) -> None:
    if page.parent:
        siblings = page.parent.children
        del siblings[siblings.index(page, bisect_left(siblings, page.tokens, key=by_tokens))]
        page.parent = None


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """How far two lists, or two tuples, agree. It bisects, as slices are compared at the speed of C."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = min(low + 1024, (low + high + 1) // 2)
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
