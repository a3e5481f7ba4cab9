"""The cases of the samplers and of `add_accepted`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div, round_up
from candelabra.limits import MAX_DRAFTS, MAX_LOGIT_BIAS, MAX_LOGPROBS
from candelabra.ops.cuda.self_check.case import Case
from candelabra.ops.interface import Ops
from candelabra.ops.operands import Picks, SamplingTables
from candelabra.ops.reference.random_inputs import ints, on

BIASED_TOKEN = 3
LOGPROB_TOLERANCE = 1e-3  # logits are fp32 on every card


class RowSettings(NamedTuple):
    temperature: float = 1
    top_p: float = 1
    min_p: float = 0
    penalties: tuple[float, float, float] = 0, 0, 1  # presence, frequency, repetition
    top_k: int = 0
    alternatives: int = -1
    bias: float = 0  # of BIASED_TOKEN


class ScriptedPick(NamedTuple):
    row: int
    target: int = -1
    masked: int = 0
    depth: int = 0
    draft: int = 0


ROWS = [
    RowSettings(),  # the null row
    RowSettings(temperature=0, alternatives=5),
    RowSettings(temperature=1.7),
    RowSettings(temperature=3, top_k=20, top_p=0.95),
    RowSettings(top_p=0.9, min_p=0.01),
    RowSettings(penalties=(1.5, 0.4, 1.3)),
    RowSettings(bias=100),
]
PICKS = [
    ScriptedPick(1),
    ScriptedPick(2, masked=1),
    *map(ScriptedPick, (3, 4, 5, 6)),
    ScriptedPick(6, depth=1, draft=BIASED_TOKEN),  # a right draft, then a wrong one
    ScriptedPick(6, depth=2, draft=BIASED_TOKEN + 1),
    ScriptedPick(1, target=11),
]
TIED_PICK = 2  # it has a top-k, and gets many equal logits


def random_tables(vocab: int) -> SamplingTables:
    rows = len(ROWS)
    floats = [[row.temperature, row.top_p, row.min_p, *row.penalties] for row in ROWS]
    return SamplingTables(
        floats=torch.tensor(floats, dtype=torch.float32),
        ints=torch.tensor(
            [[seed << 40, r.top_k, r.alternatives, r.bias != 0] for seed, r in enumerate(ROWS)]
        ),
        bias_tokens=torch.full([rows, MAX_LOGIT_BIAS], BIASED_TOKEN, dtype=torch.int32),
        bias_values=torch.tensor([[float(row.bias)] for row in ROWS]).expand(-1, MAX_LOGIT_BIAS),
        seen=torch.randint(6, [rows, vocab], dtype=torch.int32),
        last_tokens=torch.zeros(1 + MAX_DRAFTS, rows, dtype=torch.int32),
        accepted=torch.randint(1, MAX_DRAFTS, [rows], dtype=torch.int32),
    )


@dataclass(frozen=True)
class SampleCase(Case):
    vocab: int
    ranks: int
    shard: int

    @staticmethod
    def of(logits: Tensor, tables: SamplingTables, picks: Picks) -> Case:
        return SampleCase(tables.seen.shape[1], len(logits), logits.shape[2])

    def tolerance(self, dtype: torch.dtype) -> float:
        return LOGPROB_TOLERANCE

    def outputs(self, ops: Ops, sizes: Sequence[int]) -> Iterator[Tensor]:
        count, tables = len(PICKS), on(ops, random_tables(self.vocab))
        rows, targets, masked, depths, drafts = (ints(ops, column) for column in zip(*PICKS, strict=True))
        picks = Picks(
            rows=rows,
            positions=ints(ops, 1001 * torch.arange(count)),
            targets=targets,
            tokens=ints(ops, torch.zeros(count, 1 + MAX_LOGPROBS)),
            logprobs=ops.upload(torch.zeros(count, 1 + MAX_LOGPROBS)),
            depths=depths,
            drafts=drafts,
            masked=masked,
            masks=ints(ops, 1 << torch.randint(31, [count, self.vocab // 32 + 1])),  # one token in 32
        )
        logits = 2 * torch.randn(self.ranks, count, self.shard)
        logits[:, TIED_PICK].round_()
        self.sample(ops, ops.upload(logits), tables, picks)
        assert tables.accepted is not None
        yield from (picks.tokens, picks.logprobs, tables.seen, tables.last_tokens, tables.accepted)

    def sample(self, ops: Ops, logits: Tensor, tables: SamplingTables, picks: Picks) -> None:
        ops.sample(logits, tables, picks)


class CandidatesCase(SampleCase):
    """Only a draw shows what candidates hold, so the ops are checked together. One card plays all ranks."""

    @staticmethod
    def of_sample_top_k(logits: Tensor, tokens: range, tables: SamplingTables, picks: Picks) -> Case:
        return CandidatesCase._of_ranks(1, tables)

    @staticmethod
    def of_find(out: Tensor, logits: Tensor, tokens: range, tables: SamplingTables, picks: Picks) -> Case:
        return CandidatesCase._of_ranks(max(2, ceil_div(tables.vocab, logits.shape[1])), tables)

    @staticmethod
    def of_draw(candidates: Tensor, tables: SamplingTables, picks: Picks) -> Case:
        return CandidatesCase._of_ranks(len(candidates), tables)

    @staticmethod
    def _of_ranks(ranks: int, tables: SamplingTables) -> Case:
        return CandidatesCase(tables.vocab, ranks, round_up(ceil_div(tables.vocab, ranks), 16))

    def sample(self, ops: Ops, logits: Tensor, tables: SamplingTables, picks: Picks) -> None:
        sample_as_all_ranks(ops, logits, tables, picks)


def sample_as_all_ranks(ops: Ops, logits: Tensor, tables: SamplingTables, picks: Picks) -> None:
    """Sample from the candidates of logits [ranks, R, shard], with the ops that so many ranks would call."""
    ranks, count, shard = logits.shape
    vocabulary = range(tables.vocab)
    if ranks == 1:
        ops.sample_top_k(logits[0], vocabulary, tables, picks)
        return
    candidates = ops.candidates_buffer(ranks, count)
    for rank in range(ranks):
        tokens = vocabulary[rank * shard : (rank + 1) * shard]
        ops.find_candidates(candidates[rank], logits[rank], tokens, tables, picks)
    ops.draw_candidates(candidates, tables, picks)


@dataclass(frozen=True)
class AddAcceptedCase(Case):
    vocab: int  # its kernel is compiled with the sampler's

    @staticmethod
    def of(values: Tensor, rows: Tensor, tables: SamplingTables) -> Case:
        return AddAcceptedCase(tables.seen.shape[1])

    def outputs(self, ops: Ops, sizes: Sequence[int]) -> Iterator[Tensor]:
        values = ints(ops, torch.randint(100, [4, 3]))
        ops.add_accepted(values, ints(ops, [5, 1, 2]), on(ops, random_tables(self.vocab)))
        yield values
