"""Sampling on the device, in three launches. kernels/sample.cuh explains them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.limits import MAX_LOGIT_BIAS, MAX_LOGPROBS, NULL
from candelabra.ops.cuda.context import CudaContext
from candelabra.ops.operands import REJECTED, Picks, SamplingTables

THREADS = 128  # where a warp takes one segment of the vocabulary
MAX_SEGMENTS = 1024  # the filter has a thread for each
SUMMARY_BYTES, VERDICT_BYTES = 20, 16
CONSTANTS = {
    "BF16": False,
    "NULL_ROW": NULL,
    "REJECTED": REJECTED,
    "MAX_LOGPROBS": MAX_LOGPROBS,
    "MAX_LOGIT_BIAS": MAX_LOGIT_BIAS,
}


class Workspace(NamedTuple):
    """As in kernels/sample.cuh."""

    logits: Tensor
    shard: int
    adjusted: Tensor
    summaries: Tensor
    verdicts: Tensor


def sample(ops: CudaContext, logits: Tensor, tables: SamplingTables, picks: Picks) -> None:
    _, count, shard = logits.shape
    segment = _segment(tables.vocab)
    segments = ceil_div(tables.vocab, segment)
    defines, grid = CONSTANTS | {"SEGMENT": segment}, (ceil_div(32 * segments, THREADS), count)
    work = Workspace(
        logits,
        shard,
        adjusted=ops.buffer("sample adjusted", count, segments, segment, dtype=torch.float32),
        summaries=ops.buffer("sample summaries", count, MAX_SEGMENTS, SUMMARY_BYTES, dtype=torch.uint8),
        verdicts=ops.buffer("sample verdicts", count, VERDICT_BYTES, dtype=torch.uint8),
    )
    inputs: dict[str, Any] = {"work": work, "tables": tables, "picks": picks}
    ops.launch("sample_survey.cu", "sample_survey", defines, grid, THREADS, **inputs)
    ops.launch("sample_filter.cu", "sample_filter", defines, count, MAX_SEGMENTS, **inputs)
    inputs["estimates"] = ops.buffer("sample estimates", count, segments, dtype=torch.float32)
    inputs["counters"] = ops.counters(2 * count)
    ops.launch("sample_draw.cu", "sample_draw", defines, grid, THREADS, **inputs)


def add_accepted(ops: CudaContext, values: Tensor, rows: Tensor, tables: SamplingTables) -> None:
    defines = CONSTANTS | {"SEGMENT": _segment(tables.vocab)}  # the sampler's, so that no more is compiled
    ops.launch(
        "sample_draw.cu",
        "add_accepted",
        defines,
        len(values),
        THREADS,
        values=values,
        count=len(rows),
        rows=rows,
        accepted=tables.accepted,
    )


def _segment(vocab: int) -> int:
    """The tokens that one warp surveys."""
    return 256 * ceil_div(vocab, 256 * MAX_SEGMENTS)
