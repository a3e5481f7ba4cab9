"""Sampling on the device: from whole logits (kernels/sample.cuh) or candidates (kernels/candidates.cuh)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.limits import MAX_CANDIDATES, MAX_LOGIT_BIAS, MAX_LOGPROBS, NULL
from candelabra.ops.cuda.compiler import Define
from candelabra.ops.cuda.context import CudaContext
from candelabra.ops.operands import CANDIDATE_WORDS, REJECTED, SKIPPED, Picks, SamplingTables

THREADS = 128  # where a warp takes one segment of the vocabulary
MAX_SEGMENTS = 1024  # the filter has a thread for each
DRAW_THREADS = 128  # of the block that draws a token from the candidates
SUMMARY_BYTES, VERDICT_BYTES = 20, 16
CONSTANTS: dict[str, Define] = {
    "BF16": False,
    "NULL_ROW": NULL,
    "REJECTED": REJECTED,
    "SKIPPED": SKIPPED,
    "CANDIDATE_WORDS": CANDIDATE_WORDS,
    "MAX_CANDIDATES": MAX_CANDIDATES,
    "MAX_LOGPROBS": MAX_LOGPROBS,
    "MAX_LOGIT_BIAS": MAX_LOGIT_BIAS,
}


class Workspace(NamedTuple):
    """As in kernels/sample.cuh."""

    logits: Tensor
    shard: int
    first_token: int
    token_count: int
    adjusted: Tensor
    summaries: Tensor


def sample(ops: CudaContext, logits: Tensor, tables: SamplingTables, picks: Picks) -> None:
    count, defines = logits.shape[1], _defines(tables)
    segments = ceil_div(tables.vocab, _segment(tables))
    work = _survey(ops, logits, range(tables.vocab), tables, picks, for_candidates=False)
    verdicts = ops.buffer("sample verdicts", count, VERDICT_BYTES, dtype=torch.uint8)
    inputs: dict[str, Any] = {"work": work, "tables": tables, "picks": picks, "verdicts": verdicts}
    ops.launch("sample_filter.cu", "sample_filter", defines, count, MAX_SEGMENTS, **inputs)
    inputs["estimates"] = ops.buffer("sample estimates", count, segments, dtype=torch.float32)
    inputs["counters"] = ops.counters(2 * count)
    ops.launch("sample_draw.cu", "sample_draw", defines, _grid(segments, count), THREADS, **inputs)


def find_candidates(
    ops: CudaContext, out: Tensor | None, logits: Tensor, tokens: range, tables: SamplingTables, picks: Picks
) -> None:
    """Without `out`, there is no other rank, and the same launch draws from them."""
    work = _survey(ops, logits[None], tokens, tables, picks, for_candidates=True)
    ops.launch(
        "candidates_find.cu",
        "find_candidates",
        _defines(tables, DRAWS=out is None),
        len(logits),
        MAX_SEGMENTS,
        out=out,
        work=work,
        tables=tables,
        picks=picks,
        counters=ops.counters(len(logits)),
    )


def draw_candidates(ops: CudaContext, candidates: Tensor, tables: SamplingTables, picks: Picks) -> None:
    ranks, count, _ = candidates.shape
    ops.launch(
        "candidates_draw.cu",
        "draw_candidates",
        _defines(tables, RANKS=ranks),
        count,
        DRAW_THREADS,
        candidates=candidates,
        tables=tables,
        picks=picks,
        counters=ops.counters(count),
    )


def add_accepted(ops: CudaContext, values: Tensor, rows: Tensor, tables: SamplingTables) -> None:
    ops.launch(
        "sample_draw.cu",
        "add_accepted",
        _defines(tables),  # the sampler's, so that no more is compiled
        len(values),
        THREADS,
        values=values,
        count=len(rows),
        rows=rows,
        accepted=tables.accepted,
    )


def _survey(
    ops: CudaContext,
    logits: Tensor,
    tokens: range,
    tables: SamplingTables,
    picks: Picks,
    for_candidates: bool,
) -> Workspace:
    """The first launch of either way. logits [ranks, R, shard] are those of `tokens`."""
    _, count, shard = logits.shape
    segments = ceil_div(len(tokens), _segment(tables))
    work = Workspace(
        logits,
        shard,
        tokens.start,
        len(tokens),
        adjusted=ops.buffer("sample adjusted", count, segments, _segment(tables), dtype=torch.float32),
        summaries=ops.buffer("sample summaries", count, MAX_SEGMENTS, SUMMARY_BYTES, dtype=torch.uint8),
    )
    inputs: dict[str, Any] = {
        "work": work,
        "tables": tables,
        "picks": picks,
        "for_candidates": for_candidates,
    }
    ops.launch(
        "sample_survey.cu", "sample_survey", _defines(tables), _grid(segments, count), THREADS, **inputs
    )
    return work


def _grid(segments: int, count: int) -> tuple[int, int]:
    """A warp for each segment of each pick."""
    return ceil_div(32 * segments, THREADS), count


def _defines(tables: SamplingTables, **others: Define) -> dict[str, Define]:
    return CONSTANTS | {"SEGMENT": _segment(tables), **others}


def _segment(tables: SamplingTables) -> int:
    """The tokens that one warp surveys."""
    return 256 * ceil_div(tables.vocab, 256 * MAX_SEGMENTS)
