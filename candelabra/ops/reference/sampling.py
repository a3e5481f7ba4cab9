"""Gumbel-max sampling whose noise is a function of (seed, position, token) and of nothing else."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from candelabra.arithmetic import span
from candelabra.ops.operands import REJECTED, SKIPPED, Picks, SamplingTables

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
HUGE = 1e37  # an extreme repetition penalty must not overflow


def sample(logits: Tensor, tables: SamplingTables, picks: Picks) -> None:
    everything = range(tables.vocab)
    rows_of_logits = logits.transpose(0, 1).flatten(1)[:, : tables.vocab]
    for pick in picks_to_answer(tables, picks):
        raw, row, token = rows_of_logits[pick], int(picks.rows[pick]), int(picks.targets[pick])
        if not raw.isfinite().all():
            picks.tokens[pick, 0] = -1
            continue
        if token < 0:
            x = adjust(raw, everything, tables.seen[row], tables, picks, pick)
            top_k = int(tables.ints[row, 1])
            token = choose(x, torch.arange(tables.vocab), top_k, tables, picks, pick)
            remember(token, tables, picks, pick)
        picks.tokens[pick, 0] = token
        alternatives = int(tables.ints[row, 2])
        if alternatives >= 0:
            picks.tokens[pick, 1 : 1 + alternatives] = likeliest(raw, alternatives)
            reported = picks.tokens[pick, : 1 + alternatives]
            picks.logprobs[pick, : 1 + alternatives] = raw.log_softmax(0)[reported]


def picks_to_answer(tables: SamplingTables, picks: Picks) -> Iterator[int]:
    """Each must be answered before the next is taken. One that follows a wrong draft is rejected here."""
    for pick, target in enumerate(picks.targets.tolist()):
        if target == SKIPPED:
            continue
        drafts = drafts_before(tables, picks, pick)
        if drafts and picks.tokens[pick - 1, 0] != drafts[-1]:
            picks.tokens[pick, 0] = REJECTED
        else:
            yield pick


def drafts_before(tables: SamplingTables, picks: Picks, pick: int) -> list[int]:
    """The drafts that must be right for this pick to count."""
    if picks.depths is None or picks.drafts is None:
        return []
    drafts = picks.drafts[pick + 1 - int(picks.depths[pick]) : pick + 1].tolist()
    return [
        draft if draft >= 0 else int(tables.last_tokens[-1 - draft, picks.rows[pick]]) for draft in drafts
    ]


def likeliest(raw: Tensor, count: int) -> Tensor:  # [tokens] -> [count] indices; of equals, the first
    return raw.argsort(descending=True, stable=True)[:count]


def is_penalised(tables: SamplingTables, row: int) -> bool:
    return tables.floats[row, 3:].tolist() != [0, 0, 1]


def adjust(
    raw: Tensor, tokens: range, seen: Tensor, tables: SamplingTables, picks: Picks, pick: int
) -> Tensor:
    """The logits raw [tokens] after biases, penalties and the mask. seen [vocab] is the row's history."""
    row, own = int(picks.rows[pick]), span(tokens)
    presence, frequency, repetition = tables.floats[row, 3:].tolist()
    biases = int(tables.ints[row, 3])
    bias = torch.zeros(tables.vocab)
    bias[tables.bias_tokens[row, :biases]] = tables.bias_values[row, :biases]
    x = raw + bias[own]
    if is_penalised(tables, row):
        seen = seen[own]
        x = torch.where(seen == 0, x, torch.where(x > 0, x / repetition, x * repetition)).clamp(-HUGE, HUGE)
        x -= frequency * (seen // 2) + presence * (seen >= 2)
    if picks.masks is not None and picks.masked is not None and picks.masked[pick]:
        allowed = (picks.masks[pick, :, None] >> torch.arange(32) & 1).flatten().bool()
        x = x.masked_fill(~allowed[own], -math.inf)
    return x


def choose(x: Tensor, tokens: Tensor, top_k: int, tables: SamplingTables, picks: Picks, pick: int) -> int:
    """One of tokens [N], whose adjusted logits are x [N]."""
    temperature, top_p, min_p = tables.floats[picks.rows[pick], :3].tolist()
    if temperature:
        x = truncate((x - x.max()) / temperature, top_k, top_p, min_p) + noise(tokens, tables, picks, pick)
    return int(tokens[x == x.max()].min())


def remember(token: int, tables: SamplingTables, picks: Picks, pick: int) -> None:
    """Enter a sampled token in its row's history."""
    row = int(picks.rows[pick])
    tables.last_tokens.view(-1)[row] = token
    if is_penalised(tables, row):
        tables.seen[row, token] += 2
    if tables.accepted is not None:
        tables.accepted[row] = 0 if picks.depths is None else picks.depths[pick]


def truncate(x: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:  # x [vocab], whose largest is 0
    """Each filter sees what the one before left, and is a threshold: equal tokens stay or go together."""
    if min_p:
        x = x.masked_fill(x < math.log(min_p), -math.inf)
    if 0 < top_k < len(x):
        x = x.masked_fill(x < x.topk(top_k).values[-1], -math.inf)
    if top_p < 1:
        ordered = x.sort(descending=True).values
        short = int((ordered.double().softmax(0).cumsum(0)[:-1] < top_p).sum())
        x = x.masked_fill(x < ordered[short], -math.inf)
    return x


def noise(tokens: Tensor, tables: SamplingTables, picks: Picks, pick: int) -> Tensor:  # [N] -> [N] fp64
    return gumbel(int(tables.ints[picks.rows[pick], 0]), int(picks.positions[pick]), tokens)


def gumbel(seed: int, position: int, tokens: Tensor) -> Tensor:
    start = mix(np.array([seed]).astype(np.uint64))
    key = mix(start + GOLDEN * np.array([position + 1], np.uint64))
    bits = mix(key + GOLDEN * (tokens.numpy() + 1).astype(np.uint64))
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52  # never 0 or 1
    return torch.from_numpy(-np.log(-np.log(uniform)))


def mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)
