"""Sampling on the device, in three launches. kernels/sample.cuh explains them."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.limits import MAX_LOGIT_BIAS, MAX_LOGPROBS, NULL
from candelabra.ops.operands import REJECTED, Picks, SamplingTables

if TYPE_CHECKING:
    from candelabra.ops.cuda.backend import CudaOps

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


def sample(ops: "CudaOps", logits: Tensor, tables: SamplingTables, picks: Picks) -> None:
    (_, count, shard), vocab = logits.shape, tables.seen.shape[1]
    segment = _segment(vocab)
    segments = ceil_div(vocab, segment)
    defines, grid = CONSTANTS | {"SEGMENT": segment}, (ceil_div(32 * segments, THREADS), count)

    adjusted = ops.buffer("sample adjusted", count, segments, segment, dtype=torch.float32)
    summaries = ops.buffer("sample summaries", count, MAX_SEGMENTS, SUMMARY_BYTES, dtype=torch.uint8)
    verdicts = ops.buffer("sample verdicts", count, VERDICT_BYTES, dtype=torch.uint8)
    estimates = ops.buffer("sample estimates", count, segments, dtype=torch.float32)
    common = adjusted, summaries, logits, shard, vocab, picks.rows, picks.targets, tables.floats, tables.ints
    drafts = picks.depths, picks.drafts, tables.last_tokens, len(tables.floats)
    masks = picks.masked, picks.masks, 0 if picks.masks is None else picks.masks.stride(0)

    adjustments = tables.bias_tokens, tables.bias_values, tables.seen, *masks
    ops.launch("sample_survey.cu", "sample_survey", defines, grid, THREADS, *common, *drafts, *adjustments)
    answers = verdicts, picks.tokens, picks.logprobs
    ops.launch("sample_filter.cu", "sample_filter", defines, count, MAX_SEGMENTS, *common, *answers)
    draw = picks.positions, tables.seen, tables.accepted, estimates, ops.counters(2 * count)
    ops.launch("sample_draw.cu", "sample_draw", defines, grid, THREADS, *common, *drafts, *answers, *draw)


def add_accepted(ops: "CudaOps", values: Tensor, rows: Tensor, tables: SamplingTables) -> None:
    defines = CONSTANTS | {"SEGMENT": _segment(tables.seen.shape[1])}  # the sampler's: no more to compile
    arguments = values, len(rows), rows, tables.accepted
    ops.launch("sample_draw.cu", "add_accepted", defines, len(values), THREADS, *arguments)


def _segment(vocab: int) -> int:
    return 256 * ceil_div(vocab, 256 * MAX_SEGMENTS)
