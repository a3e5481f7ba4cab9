"""Turn a step into ops. A decode step is recorded once for its size and replayed."""

from itertools import accumulate

import torch
from torch import Tensor

from candelabra.comm.messages import Advance, Capacity, Step, StepResult
from candelabra.daemon.sampler import Pick, Sampler
from candelabra.limits import NULL, PAGE
from candelabra.models.cache import Cache
from candelabra.models.decoder import Decoder
from candelabra.ops.interface import Program
from candelabra.ops.operands import Batch

PADDING = Advance(row=NULL, start=0, tokens=[0], first_page=0, pages=[], targets=[])


class Runner:
    def __init__(self, model: Decoder, limits: Capacity) -> None:
        self.model, self.ops = model, model.ops
        ops, rows = self.ops, 1 + limits.max_num_seqs
        self.buckets = sorted({ops.bucket(count) for count in range(1, rows)})
        # The most tokens and the most sequences that a step can have, both at once.
        seqs = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        self.largest_step = [1] * (seqs - 1) + [limits.max_num_batched_tokens - seqs + 1]
        tokens = max(limits.max_num_batched_tokens, self.buckets[-1])

        self._inputs = ops.empty([4 * tokens + 1], torch.int32)
        self._hidden = ops.empty([tokens, model.config.hidden], ops.dtype)
        # A rehearsal runs in the null row, and may be longer than the context.
        pages = -(-max(limits.max_model_len, tokens) // PAGE)
        self._page_table = ops.empty([rows, pages], torch.int32).zero_()
        self._slots = ops.empty([rows], torch.int32).zero_()
        self.sampler = Sampler(model, self._hidden, rows)
        self.allocate_cache(0, 0)

    def allocate_cache(self, pages: int, slots: int) -> None:
        self.cache = Cache(self.ops, self.model.cache_entries, pages, slots)
        self._decodes: dict[int, Program] = {}

    def run(self, step: Step) -> StepResult:
        for admit in step.admits:
            self._slots[admit.row].fill_(admit.slot)
            self.sampler.admit(admit)
        self.cache.copy(step.page_copies, paged=True)
        self.cache.copy(step.slot_copies, paged=False)
        picks: list[Pick] = []
        end = 0
        for advance in step.advances:
            if advance.pages:
                self._write(self._page_table[advance.row, advance.first_page :], advance.pages)
            end += len(advance.tokens)
            after = advance.start + len(advance.tokens) + 1
            for back, target in enumerate(advance.targets, -len(advance.targets)):
                picks.append(Pick(end + back, advance.row, after + back, target))

        count = len(step.advances)
        if end == count:
            bucket = self.ops.bucket(count)
            self._stage(step.advances + [PADDING] * (bucket - count))
            self.decode(bucket)()
        else:
            self._stage(step.advances)
            self.ops.run(self._forward([len(advance.tokens) for advance in step.advances]))
        return StepResult(step.number, *self.sampler.run(picks))

    def decode(self, bucket: int) -> Program:
        if bucket not in self._decodes:
            self._decodes[bucket] = self.ops.record(self._forward([1] * bucket))
        return self._decodes[bucket]

    def rehearsal(self, lengths: list[int]) -> Program:
        """Stage a step of sequences this long in the null row. Returns its ops, the sampler's included."""
        self._stage([Advance(NULL, 0, [0] * length, 0, [], []) for length in lengths])
        forward, sample = self._forward(lengths), self.sampler.rehearsal(sum(lengths))

        def step() -> None:
            forward()
            sample()

        return step

    def _stage(self, advances: list[Advance]) -> None:
        tokens = [token for a in advances for token in a.tokens]
        positions = [p for a in advances for p in range(a.start, a.start + len(a.tokens))]
        rows = [a.row for a in advances for _ in a.tokens]
        starts = accumulate((len(a.tokens) for a in advances), initial=0)
        self._write(self._inputs, [*tokens, *positions, *rows, *starts])

    def _forward(self, lengths: list[int]) -> Program:
        """The ops for what `_stage` wrote."""
        count = sum(lengths)
        tokens, positions, rows = self._inputs[: 3 * count].view(3, count)
        starts = self._inputs[3 * count :][: len(lengths) + 1]
        tables = self._page_table, self._slots, self.sampler.tables.last_tokens
        batch = Batch(tokens, positions, rows, starts, lengths.count(1), max(lengths), *tables)
        return lambda: self.model.forward(self._hidden[:count], batch, self.cache)

    def _write(self, target: Tensor, values: list[int]) -> None:
        self.ops.write(target[: len(values)], torch.tensor(values, dtype=torch.int32))
