"""Drafts from the MTP head. They are queued right behind the sampler, and stay on the device."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from msgspec import structs
from torch import Tensor

from candelabra.comm.messages import SAMPLE, Admit, Sampling
from candelabra.daemon.candidates import sample_candidates
from candelabra.daemon.sampling_settings import write_settings
from candelabra.limits import MAX_LOGPROBS, NULL
from candelabra.models.cache import Cache
from candelabra.models.decoder import Decoder
from candelabra.models.draft_head import MAX_ROWS
from candelabra.models.mtp import saved_at
from candelabra.ops.interface import Program, Reading
from candelabra.ops.operands import Batch, Picks, SamplingTables

# With up to this many sequences, the draft passes are a large share of a round's time. They are then recorded
# as one program, for each depth and each tier of the head. More sequences would gain little from either, and
# share one recording of each pass.
FEW_ROWS = 4

# A round's inputs go to the device as one table, with a column for each sequence. These are its lines.
SHIFTS = slice(0, 3)  # as in `Batch`
ROW, TARGET = 3, 4  # as in `Picks`
# The host does not know yet how many drafts this step accepts. The device adds that to all lines below.
SAVED = 5  # where the decoder's last output is
POSITIONS = 6  # and the lines after it: the position of the sampled token, then that of each draft


class DraftStart(NamedTuple):
    """Where one sequence's drafts begin."""

    row: int
    slot: int
    position: int  # of the token that is being sampled, if this step accepts no draft
    shift: int  # of that token's rotation, after images
    recent_tokens: Iterable[int]  # which decide how much of the LM head to read


class Passes(NamedTuple):
    """Draft passes that are recorded as one program."""

    bucket: int
    drafts: range  # their numbers in the round
    tier: int  # of the `DraftHead`


PADDING = DraftStart(NULL, NULL, 0, 0, ())


class MtpDrafter:
    """Runs the MTP head once for each draft, and samples from its logits.

    It samples with the reply's own noise. So if the head's logits are right, its draft is the very token that
    the sampler will choose, at any temperature.
    """

    _cache: Cache
    _drafts: Reading

    def __init__(self, model: Decoder, sampling: SamplingTables, page_table: Tensor, slots: Tensor) -> None:
        assert model.mtp
        self._model, self._mtp, self._ops = model, model.mtp, model.ops
        self._page_table, self._slots = page_table, slots
        ops, seqs = self._ops, len(slots) - 1
        self.buckets = sorted({ops.bucket(count + 1) for count in range(min(seqs, MAX_ROWS))})
        self.max_rows, self.max_depth = self.buckets[-1], self._mtp.depth
        floats, ints = (ops.empty(table.shape, table.dtype) for table in (sampling.floats, sampling.ints))
        self._sampling = replace(sampling, floats=floats, ints=ints)

        rows = self.max_rows
        self._lines = POSITIONS + 1 + self.max_depth
        self._staged = ops.empty([self._lines * rows], torch.int32)
        self._starts = ops.upload(torch.arange(rows + 1, dtype=torch.int32))
        # Pass i feeds line i of `last_tokens`, which a `Batch` names as the token -1 - i.
        inputs = -1 - torch.arange(self.max_depth, dtype=torch.int32)
        self._inputs = ops.upload(inputs[:, None].expand(-1, rows))
        self._hidden = ops.empty([rows, model.config.hidden], ops.dtype)
        self._tokens = ops.empty([rows, 1 + MAX_LOGPROBS], torch.int32)
        self._logprobs = ops.empty([rows, 1 + MAX_LOGPROBS], torch.float32)
        self.admit(Admit(NULL, NULL, Sampling(), [], []))

    def use(self, cache: Cache) -> None:
        self._cache = cache
        self._programs: dict[Passes, Program] = {}

    def admit(self, admit: Admit) -> None:
        """Drafts go without penalties, which would add them to the sampler's counts of tokens seen."""
        plain = structs.replace(
            admit.sampling, presence_penalty=0, frequency_penalty=0, repetition_penalty=1, logprobs=None
        )
        write_settings(self._model, self._sampling, admit.row, plain)

    def draft(self, starts: list[DraftStart], depth: int, to_host: bool) -> None:
        """Queue `depth` drafts for each sequence. With `to_host` they can be `read`, as a grammar needs."""
        bucket = self._stage(starts)
        for passes in self._round(bucket, depth, self._tier_for(starts)):
            self._program(passes)()
        if to_host:
            self._drafts = self._ops.read(self._sampling.last_tokens)

    def read(self, row: int, count: int) -> list[int]:
        return [tokens[row] for tokens in self._drafts.values()[1 : 1 + count]]

    def dry_run_program(self, count: int) -> Program:
        bucket = self._stage([PADDING] * min(count, self.max_rows))
        return partial(self._pass, bucket, 0, self._mtp.head.last_tier)

    def dry_run(self, recorded: bool) -> None:
        """Run each program that can be recorded, in the null row."""
        # A shallow round launches nothing that the deepest does not, so it matters only as a recording.
        depths = range(1, 1 + self.max_depth) if recorded else [self.max_depth]
        last_tier = self._mtp.head.last_tier
        for bucket in self.buckets:
            self._stage([PADDING] * bucket)
            tiers = range(1 + last_tier) if bucket <= FEW_ROWS else [last_tier]
            rounds = (self._round(bucket, depth, tier) for depth in depths for tier in tiers)
            for passes in dict.fromkeys(chain.from_iterable(rounds)):
                program = self._program(passes) if recorded else partial(self._run, passes)
                program()

    def _tier_for(self, starts: list[DraftStart]) -> int:
        head = self._mtp.head
        if len(starts) > FEW_ROWS or not head.last_tier:
            return head.last_tier
        return max(head.tier_for(start.recent_tokens) for start in starts)

    def _round(self, bucket: int, depth: int, tier: int) -> list[Passes]:
        if bucket <= FEW_ROWS:
            return [Passes(bucket, range(depth), tier)]
        return [Passes(bucket, range(index, index + 1), tier) for index in range(depth)]

    def _program(self, passes: Passes) -> Program:
        if passes not in self._programs:
            self._programs[passes] = self._ops.record(partial(self._run, passes))
        return self._programs[passes]

    def _run(self, passes: Passes) -> None:
        for index in passes.drafts:
            self._pass(passes.bucket, index, passes.tier)

    def _stage(self, starts: list[DraftStart]) -> int:
        """Returns the bucket."""
        bucket = self._ops.bucket(len(starts))
        columns = []
        for row, slot, position, shift, _ in starts + [PADDING] * (bucket - len(starts)):
            target = 0 if row == NULL else SAMPLE  # padding scores a token, which changes nothing
            positions = range(position, position + 1 + self.max_depth)
            columns.append([shift, shift, shift, row, target, saved_at(slot, 0), *positions])
        lines = list(zip(*columns, strict=True))
        self._ops.write(self._view(bucket), torch.tensor(lines, dtype=torch.int32))
        return bucket

    def _view(self, count: int) -> Tensor:  # [lines, count]
        return self._staged[: self._lines * count].view(-1, count)

    def _pass(self, count: int, index: int, tier: int) -> None:
        """Make draft number `index` for `count` sequences."""
        ops, sampling, staged = self._ops, self._sampling, self._view(count)
        x, rows, positions = self._hidden[:count], staged[ROW], staged[POSITIONS:]
        if index == 0:
            ops.add_accepted(staged[SAVED:], rows, sampling)
        batch = Batch(
            tokens=self._inputs[index, :count],
            positions=positions[index],
            rows=rows,
            starts=self._starts[: count + 1],
            singles=count,
            longest=1,
            page_table=self._page_table,
            slots=self._slots,
            last_tokens=sampling.last_tokens,
            shifts=staged[SHIFTS] if self._model.tower else None,
        )
        self._mtp.draft(x, staged[SAVED] if index == 0 else None, batch, self._cache)
        # The draft goes where the last token would, one line of the table further down.
        into = replace(sampling, last_tokens=sampling.last_tokens[index + 1 :], accepted=None)
        outputs = self._tokens[:count], self._logprobs[:count]
        picks = Picks(rows, positions[index + 1], staged[TARGET], *outputs)
        logits = self._mtp.head.logits(x, tier)
        sample_candidates(self._model, logits, range(self._model.config.vocab), into, picks)
