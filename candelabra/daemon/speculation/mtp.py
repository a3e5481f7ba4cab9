"""Drafts from the MTP head. They are queued right behind the sampler, and stay on the device."""

from dataclasses import replace
from functools import partial

import torch
from msgspec import structs
from torch import Tensor

from candelabra.comm.messages import SAMPLE, Admit, Sampling
from candelabra.daemon.step.pending_step import Part
from candelabra.daemon.step.sampler import write_settings
from candelabra.limits import MAX_LOGPROBS, NULL
from candelabra.models.cache import Cache
from candelabra.models.decoder import Decoder
from candelabra.models.mtp import saved_at
from candelabra.ops.interface import Program, Reading
from candelabra.ops.operands import Batch, Picks, SamplingTables

FIELDS = 7  # that are staged for a sequence, besides a position for each draft
PADDING = NULL, NULL, 0, 0


class Drafter:
    """It samples with the reply's own noise, so where the head is right about the logits, its draft wins."""

    _cache: Cache
    _drafts: Reading

    def __init__(self, model: Decoder, tables: SamplingTables, page_table: Tensor, slots: Tensor) -> None:
        assert model.mtp
        self._model, self._mtp, self._ops = model, model.mtp, model.ops
        self._page_table, self._slots = page_table, slots
        ops, rows = self._ops, len(slots)
        self.buckets = sorted({ops.bucket(count + 1) for count in range(min(rows - 1, ops.logit_rows))})
        floats, ints = (ops.empty(table.shape, table.dtype) for table in (tables.floats, tables.ints))
        self._tables = replace(tables, floats=floats, ints=ints)
        most = self.buckets[-1]
        self._staged = ops.empty([(FIELDS + self._mtp.depth) * most], torch.int32)
        self._starts = ops.upload(torch.arange(most + 1, dtype=torch.int32))
        self._inputs = ops.upload(
            -1 - torch.arange(self._mtp.depth, dtype=torch.int32)[:, None].expand(-1, most)
        )
        self._hidden = ops.empty([most, model.config.hidden], ops.dtype)
        self._tokens = ops.empty([most, 1 + MAX_LOGPROBS], torch.int32)
        self._logprobs = ops.empty([most, 1 + MAX_LOGPROBS], torch.float32)
        self.admit(Admit(NULL, NULL, Sampling(), [], []))

    def use(self, cache: Cache) -> None:
        self._cache = cache
        self._programs: dict[tuple[int, int], Program] = {}

    def admit(self, admit: Admit) -> None:
        """Without penalties, a draft leaves no trace in the counts that it shares with the sampler."""
        plain = structs.replace(
            admit.sampling, presence_penalty=0, frequency_penalty=0, repetition_penalty=1, logprobs=None
        )
        write_settings(self._model, self._tables, admit.row, plain)

    def draft(self, parts: list[Part], price: float) -> int:
        """Draft for the step after this one. Returns how deep."""
        chosen: list[Part] = []
        for part in parts:
            if part.samples and len(chosen) < self.buckets[-1]:
                part.row.predicted = part.row.depth(min(part.advance.drafts, self._mtp.depth), price)
                chosen += [part] * bool(part.row.predicted)
        if not chosen:
            return 0
        # All go equally deep, and each has pages only for the drafts that it was allowed.
        depth = min(max(p.row.predicted for p in chosen), min(p.advance.drafts for p in chosen))
        for part in chosen:
            part.row.predicted = min(part.row.predicted, depth)
        bucket = self._stage(
            [(p.row.index, p.row.slot, p.start + len(p.tokens), p.row.shifts.last) for p in chosen]
        )
        for index in range(depth):
            self.program(bucket, index)()
        if any(part.row.guide for part in chosen):
            self._drafts = self._ops.read(self._tables.last_tokens)
        return depth

    def read(self, row: int, count: int) -> list[int]:
        """For a row with a guide."""
        return [tokens[row] for tokens in self._drafts.values()[1 : 1 + count]]

    def program(self, bucket: int, index: int) -> Program:
        if (bucket, index) not in self._programs:
            self._programs[bucket, index] = self._ops.record(partial(self._pass, bucket, index))
        return self._programs[bucket, index]

    def dry_run_program(self, count: int) -> Program:
        return partial(self._pass, self._stage([PADDING] * min(count, self.buckets[-1])), 0)

    def dry_run(self, recorded: bool) -> None:
        for bucket in self.buckets:
            self.dry_run_program(bucket)
            for index in range(self._mtp.depth):
                (self.program(bucket, index) if recorded else partial(self._pass, bucket, index))()

    def _stage(self, sequences: list[tuple[int, int, int, int]]) -> int:
        """Each is (row, slot, position of the sampled token if no draft was accepted, its shift)."""
        bucket = self._ops.bucket(len(sequences))
        columns = [
            [
                *[shift] * 3,
                row,
                SAMPLE if row != NULL else 0,
                saved_at(slot, 0),
                *range(position, position + self._mtp.depth + 1),
            ]
            for row, slot, position, shift in sequences + [PADDING] * (bucket - len(sequences))
        ]
        self._ops.write(
            self._columns(bucket), torch.tensor(list(zip(*columns, strict=True)), dtype=torch.int32)
        )
        return bucket

    def _columns(self, count: int) -> Tensor:  # [3 shifts, row, target, saved vector, positions; count]
        return self._staged[: (FIELDS + self._mtp.depth) * count].view(-1, count)

    def _pass(self, count: int, index: int) -> None:
        ops, tables, columns = self._ops, self._tables, self._columns(count)
        rows, targets, saved, *positions = columns[3:]
        x, starts = self._hidden[:count], self._starts[: count + 1]
        if index == 0:
            ops.add_accepted(columns[5:], rows, tables)
        tokens = self._inputs[index, :count]
        batch = Batch(
            tokens,
            positions[index],
            rows,
            starts,
            count,
            1,
            self._page_table,
            self._slots,
            tables.last_tokens,
            shifts=columns[:3] if self._model.tower else None,
        )
        self._mtp.draft(x, saved if index == 0 else None, batch, self._cache)
        # The draft goes where the last token would, one line of the table further down.
        into = replace(tables, last_tokens=tables.last_tokens[index + 1 :], accepted=None)
        picks = Picks(rows, positions[index + 1], targets, self._tokens[:count], self._logprobs[:count])
        ops.sample(self._model.logits(x, self._mtp.head), into, picks)
