"""Have the ranks compile a grammar while its sequence waits, so that no step has to."""

from itertools import chain, islice, zip_longest

from candelabra.comm.messages import Compile, GrammarKey
from candelabra.runtime.scheduling.fair_queue import FairQueue
from candelabra.runtime.scheduling.sequence import Sequence


class CompiledGrammars:
    """Knows which grammars the ranks hold, and chooses the next one to compile and the one to forget.

    They are compiled one at a time, and only for the sequences that will soon have a row. So keys take turns
    at it as they do at the rows, and a long queue takes no memory.
    """

    def __init__(self, waiting: FairQueue, rows: int) -> None:
        self.compiling: Sequence | None = None  # whose grammar the ranks are working on
        self._waiting, self._rows = waiting, rows
        self._held: dict[GrammarKey, None] = {}  # the one that was wanted last is last
        self._seen_changes = -1  # of the queue, when it last needed no grammar

    def is_missing_for(self, seq: Sequence) -> bool:
        return seq.grammar is not None and seq.grammar not in self._held

    def next_order(self) -> Compile | None:
        if self.compiling or self._seen_changes == self._waiting.changes:
            return None
        in_turns = filter(None, chain.from_iterable(zip_longest(*self._waiting.lines())))
        for seq in islice(in_turns, self._rows):
            if seq.grammar in self._held:
                self._held[seq.grammar] = self._held.pop(seq.grammar)
            elif seq.grammar:
                self.compiling = seq
                return Compile(seq.grammar, forget=self._make_room())
        self._seen_changes = self._waiting.changes
        return None

    def finish_order(self) -> None:
        if self.compiling and self.compiling.grammar:
            self._held[self.compiling.grammar] = None
        self.compiling = None

    def _make_room(self) -> GrammarKey | None:
        """There is room for those that wait, and for as many whose admission is on its way to the ranks."""
        if len(self._held) < 2 * self._rows:
            return None
        oldest = next(iter(self._held))
        del self._held[oldest]
        return oldest
