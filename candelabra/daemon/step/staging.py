"""A step's tokens, sent to the device in one copy. Where each lands depends on the step's size alone."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from candelabra.daemon.step.mrope import Shifts
from candelabra.limits import NULL
from candelabra.models.mtp import Links, saved_at
from candelabra.ops.interface import Ops
from candelabra.ops.operands import Batch


class Span(NamedTuple):
    """One sequence of a `Batch`. With the defaults, it is padding."""

    tokens: list[int]
    start: int = 0
    row: int = NULL
    slot: int = NULL
    depth: int = 0
    folds: int = 0
    shifts: Shifts = Shifts()


class Staging:
    def __init__(self, ops: Ops, tokens: int, *tables: Tensor, links: bool, shifts: bool) -> None:
        """`tables` are the last three of a `Batch`."""
        self._ops, self._tables = ops, tables
        self._links, self._axes = len(Links._fields) * links, 3 * shifts
        self._inputs = ops.empty([(6 + self._axes + self._links) * tokens + 1], torch.int32)

    def write(self, spans: list[Span]) -> None:
        values = [token for span in spans for token in span.tokens]
        values += [p for span in spans for p in range(span.start, span.start + len(span.tokens))]
        values += [span.row for span in spans for _ in span.tokens]
        starts = list(accumulate((len(span.tokens) for span in spans), initial=0))
        for axis in range(self._axes):
            values += [shift for s in spans for shift in s.shifts.of(axis, s.start, len(s.tokens))]
        if self._links:
            values += _links(spans, starts)
        values += [span.depth for span in spans] + [span.folds for span in spans] + starts
        self._ops.write(self._inputs[: len(values)], torch.tensor(values, dtype=torch.int32))

    def view(self, lengths: list[int], drafting: bool) -> tuple[Batch, Links | None]:
        """Of spans this long."""
        count, seqs = sum(lengths), len(lengths)
        sizes = [count] * 3 + [self._axes * count] + [count] * self._links + [seqs, seqs, seqs + 1]
        columns = self._inputs[: sum(sizes)].split(sizes)
        tokens, positions, rows, shifts, *links, depths, folds, starts = columns
        page_table, slots, last_tokens = self._tables
        batch = Batch(
            tokens,
            positions,
            rows,
            starts,
            lengths.count(1),
            max(lengths),
            page_table,
            slots,
            last_tokens,
            depths if drafting else None,
            folds if drafting else None,
            shifts.view(3, count) if self._axes else None,
        )
        return batch, Links(*links) if links else None


def _links(spans: list[Span], starts: list[int]) -> list[int]:
    in_step, saved, to_save = list(range(-1, starts[-1] - 1)), [-1] * starts[-1], [-1] * starts[-1]
    for span, first in zip(spans, starts, strict=False):
        if span.start == 0:  # nothing came before, and nothing reads this entry; it only has to be finite
            in_step[first] = first
        elif not span.depth:
            in_step[first], saved[first] = -1, saved_at(span.slot, span.folds)
        if span.row != NULL:
            to_save[first + len(span.tokens) - 1] = saved_at(span.slot, span.depth)
    return in_step + saved + to_save
