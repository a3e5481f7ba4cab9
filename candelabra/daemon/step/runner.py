"""Turn a step into ops. A decode step is recorded once for its size and replayed.

The host runs ahead of the device: it queues a step before it has the result of the one before, unless that
result decides what to queue. While it waits, the device is then busy drafting, or with the forward pass.
"""

import time
from collections.abc import Iterator
from functools import lru_cache, partial

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.comm.messages import LAST_SAMPLED, SAMPLE, Capacity, Step, StepResult
from candelabra.daemon.speculation.mtp import Drafter
from candelabra.daemon.speculation.ngram import Lookup, Odds
from candelabra.daemon.step.grammar_mask import Guides, Mask
from candelabra.daemon.step.images import Images
from candelabra.daemon.step.pending_step import Part, PendingStep
from candelabra.daemon.step.row import Row
from candelabra.daemon.step.sampler import Pick, Sampler
from candelabra.daemon.step.staging import Span, Staging
from candelabra.limits import PAGE
from candelabra.models.cache import Cache
from candelabra.models.decoder import Decoder
from candelabra.models.vision import Overlay
from candelabra.ops.interface import Program

ROOM_FOR_DRAFTS = 32  # a decode step may have this many tokens, however few sequences are allowed
OWNERS = 4096  # the latest, whose odds for lookup drafts are remembered


class Runner:
    def __init__(
        self, model: Decoder, limits: Capacity, guides: Guides | None = None, lookups: int = 0
    ) -> None:
        """`lookups` is the most drafts to take from a sequence's context."""
        self.model, self.ops, self._guides, self._lookups = model, model.ops, guides, lookups
        ops, rows = self.ops, 1 + limits.max_num_seqs
        self._most_singles = max(limits.max_num_seqs, min(ROOM_FOR_DRAFTS, limits.max_num_batched_tokens))
        self._most_tokens = limits.max_num_batched_tokens
        self.buckets = sorted({ops.bucket(count + 1) for count in range(self._most_singles)})
        # The most tokens and the most sequences that a step can have, both at once.
        seqs = min(self._most_singles, limits.max_num_batched_tokens)
        self.largest_step = [1] * (seqs - 1) + [limits.max_num_batched_tokens - seqs + 1]
        tokens = max(limits.max_num_batched_tokens, self.buckets[-1])

        self._hidden = ops.empty([tokens, model.config.hidden], ops.dtype)
        # A dry run runs in the null row, and may be longer than the context.
        pages = ceil_div(max(limits.max_model_len, tokens), PAGE)
        self._page_table = ops.empty([rows, pages], torch.int32).zero_()
        self._slots = ops.empty([rows], torch.int32).zero_()
        self.sampler = Sampler(model, self._hidden, rows)
        tables = self._page_table, self._slots, self.sampler.tables.last_tokens
        self._staging = Staging(ops, tokens, *tables, links=bool(model.mtp), shifts=bool(model.tower))
        self.images = Images(ops, model.tower, limits.image_tokens, tokens) if model.tower else None
        self._drafter = model.mtp and Drafter(model, self.sampler.tables, self._page_table, self._slots)
        self._rows: dict[int, Row] = {}
        # A reply counts its drafts, so shared odds would tell it how repetitive the text of others was.
        self._odds_of = lru_cache(OWNERS)(lambda owner: Odds())
        self._unsettled: PendingStep | None = None
        self.allocate_cache(0, 0)

    def allocate_cache(self, pages: int, slots: int) -> None:
        self.cache = Cache(self.ops, self.model.cache_entries, pages, slots)
        self.forget_recordings()
        if self._drafter:
            self._drafter.use(self.cache)

    def run(self, step: Step) -> StepResult:
        return self.launch(step).result

    def launch(self, step: Step) -> PendingStep:
        """Queue the step. When this returns, the one before it is done."""
        if self._needs_last_result(step):
            self._settle()
        started = time.perf_counter()
        self._prepare(step)
        parts = self._parts(step)
        spans = [span for part in parts for span in _spans(part)]
        decoding = not step.image_chunks and all(len(part.tokens) == 1 for part in parts)
        drafting = any(span.depth or span.folds for span in spans)
        if decoding:
            bucket = self.ops.bucket(len(spans))
            self._staging.write(spans + [Span([0])] * (bucket - len(spans)))
            self.decode(bucket, drafting)()
        else:
            lengths = [len(span.tokens) for span in spans]
            overlay = self.images.lay_out(step.image_chunks, parts, sum(lengths)) if self.images else None
            self._staging.write(spans)
            self.ops.run(self._forward(lengths, drafting, overlay))

        if any(part.row.guide for part in parts):
            self._settle()
        answers = self.sampler.run(*self._picks(parts))
        passes = self._drafter.draft(parts, step.draft_threshold) if self._drafter else 0
        if self._settle():
            started = time.perf_counter()  # the device has only now come to this step
        for part in parts:
            part.row.position, part.row.last, part.row.folds = part.start + len(part.tokens), None, 0
        typical = decoding and not step.admits and (len(spans) > len(parts) or not passes)
        is_fp16 = self.ops.dtype == torch.float16
        self._unsettled = PendingStep(step.number, parts, answers, started if typical else None, is_fp16)
        return self._unsettled

    def decode(self, bucket: int, drafting: bool = False) -> Program:
        if (bucket, drafting) not in self._decodes:
            self._decodes[bucket, drafting] = self.ops.record(self._forward([1] * bucket, drafting))
        return self._decodes[bucket, drafting]

    def dry_run_program(self, lengths: list[int]) -> Program:
        """Stage a step of sequences this long in the null row. Returns its ops, the sampler's included."""
        self._staging.write([Span([0] * length) for length in lengths])
        overlay = self.images.lay_out([], [], sum(lengths)) if self.images else None
        programs = [self._forward(lengths, False, overlay), self.sampler.dry_run_program(sum(lengths))]
        if self._drafter:
            programs.append(self._drafter.dry_run_program(len(lengths)))

        def step() -> None:
            for program in programs:
                program()

        return step

    def dry_run_decoding(self, recorded: bool) -> None:
        """Run each program that can be recorded, in the null row."""
        for bucket in self.buckets:
            self._staging.write([Span([0])] * bucket)
            for drafting in (False, True) if self._drafter or self._lookups else (False,):
                (self.decode(bucket, drafting) if recorded else self._forward([1] * bucket, drafting))()
        for bucket in self.sampler.buckets:
            eager = self.sampler.dry_run_program(bucket)
            (self.sampler.program(bucket) if recorded else eager)()
        if self._drafter:
            self._drafter.dry_run(recorded)

    def decode_alone(self, tokens: list[int], recorded: bool) -> Tensor:  # [tokens, H], on the host
        """Feed a new sequence to the model, a token at a step. No request may be running."""
        row = slot = page = 1
        self._slots[row].fill_(slot)
        self._page_table[row, 0].fill_(page)
        outputs = []
        for position, token in enumerate(tokens):
            self._staging.write([Span([token], position, row, slot)])
            (self.decode(1) if recorded else self._forward([1], False))()
            outputs.append(self._hidden[0].to("cpu", copy=True))
        return torch.stack(outputs)

    def forget_recordings(self) -> None:
        self._decodes: dict[tuple[int, bool], Program] = {}

    def _needs_last_result(self, step: Step) -> bool:
        """This depends on no clock, as every rank must draft alike."""
        if not self.ops.asynchronous or (self._unsettled and self._unsettled.drafted):
            return True
        rows = (self._rows.get(advance.row) for advance in step.advances if advance.drafts)
        return any(row and (row.predicted or row.lookup.drafts(1, step.draft_threshold)) for row in rows)

    def _settle(self) -> bool:
        flight, self._unsettled = self._unsettled, None
        if flight:
            flight.settle()
        return flight is not None

    def _prepare(self, step: Step) -> None:
        for admit in step.admits:
            lookup = Lookup(admit.prompt + admit.reply, self._odds_of(admit.owner), self._lookups)
            self._rows[admit.row] = Row(admit, self._guides, lookup)
            self._slots[admit.row].fill_(admit.slot)
            self.sampler.admit(admit)
            if self._drafter:
                self._drafter.admit(admit)
        self.cache.copy(step.page_copies, paged=True)
        self.cache.copy(step.slot_copies, paged=False)
        for advance in step.advances:
            if advance.pages:
                table = self._page_table[advance.row, advance.first_page :][: len(advance.pages)]
                self.ops.write(table, torch.tensor(advance.pages, dtype=torch.int32))

    def _parts(self, step: Step) -> list[Part]:
        lengths = [len(advance.tokens) for advance in step.advances]
        room = min(self._most_singles - lengths.count(1), self._most_tokens - sum(lengths))
        if sum(lengths) <= self.ops.exact_tokens:  # drafts must not move the step to other kernels
            room = min(room, self.ops.exact_tokens - sum(lengths))
        parts = []
        for advance in step.advances:
            row = self._rows[advance.row]
            part = Part(row, advance, advance.start, advance.tokens, [])
            if advance.tokens == [LAST_SAMPLED]:  # accepted drafts have moved it on, unknown to the scheduler
                part.start, part.tokens = row.position, [LAST_SAMPLED if row.last is None else row.last]
            if row.last is not None and advance.drafts:
                part.drafts = row.drafts(min(advance.drafts, room), step.draft_threshold)
                room -= len(part.drafts)
            row.predicted = 0
            parts.append(part)
        return parts

    def _picks(self, parts: list[Part]) -> tuple[list[Pick], dict[int, Mask]]:
        picks: list[Pick] = []
        masks: dict[int, Mask] = {}
        end = 0
        for part in parts:
            row, targets = part.row, part.advance.targets
            end += len(part.tokens)
            after = part.start + len(part.tokens) + 1
            for back, target in enumerate(targets[: len(targets) - part.samples], -len(targets)):
                picks.append(Pick(end + back, row.index, after + back, target))
            if not part.samples:
                continue
            drafts = part.drafts
            if row.guide and self._drafter and drafts and drafts[0] < 0:
                drafts = self._drafter.read(row.index, len(drafts))
            for depth, (draft, mask) in enumerate(zip([0, *drafts], row.masks(drafts), strict=True)):
                index = end - 1 + depth
                picks.append(
                    Pick(index, row.index, after - 1 + depth, SAMPLE, depth, draft, mask is not None)
                )
                if mask is not None:
                    masks[index] = mask
            end += len(drafts)
        return picks, masks

    def _forward(self, lengths: list[int], drafting: bool, overlay: Overlay | None = None) -> Program:
        """The ops for what was staged."""
        batch, links = self._staging.view(lengths, drafting)
        return partial(self.model.forward, self._hidden[: sum(lengths)], batch, self.cache, links, overlay)


def _spans(part: Part) -> Iterator[Span]:
    row = part.row
    yield Span(part.tokens, part.start, row.index, row.slot, 0, row.folds, row.shifts)
    for depth, draft in enumerate(part.drafts, 1):
        yield Span([draft], part.start + depth, row.index, row.slot, depth, 0, row.shifts)
