"""Gumbel-max sampling whose noise is a function of (seed, position, token) and of nothing else."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from candelabra.ops.operands import REJECTED, Picks, SamplingTables

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
HUGE = 1e37  # an extreme repetition penalty must not overflow


def sample(logits: Tensor, tables: SamplingTables, picks: Picks) -> None:
    vocab = tables.seen.shape[1]
    for r, raw in enumerate(logits.transpose(0, 1).flatten(1)[:, :vocab]):
        row, token = int(picks.rows[r]), int(picks.targets[r])
        depth = 0 if picks.depths is None else int(picks.depths[r])
        if depth and picks.drafts is not None:
            draft = int(picks.drafts[r])
            if picks.tokens[r - 1, 0] != (draft if draft >= 0 else tables.last_tokens[-1 - draft, row]):
                picks.tokens[r, 0] = REJECTED
                continue
        if not raw.isfinite().all():
            picks.tokens[r, 0] = -1
            continue
        if token < 0:
            token = choose(raw.clone(), allowed(picks, r, vocab), tables, row, int(picks.positions[r]))
            if tables.accepted is not None:
                tables.accepted[row] = depth
        picks.tokens[r, 0] = token
        alternatives = int(tables.ints[row, 2])
        if alternatives >= 0:
            likeliest = raw.argsort(descending=True, stable=True)[:alternatives]
            picks.tokens[r, 1 : 1 + alternatives] = likeliest
            picks.logprobs[r, : 1 + alternatives] = raw.log_softmax(0)[picks.tokens[r, : 1 + alternatives]]


def allowed(picks: Picks, r: int, vocab: int) -> Tensor:  # [vocab] bool
    if picks.masks is None or picks.masked is None or not picks.masked[r]:
        return torch.ones(vocab, dtype=torch.bool)
    return (picks.masks[r, :, None] >> torch.arange(32) & 1).flatten()[:vocab].bool()


def choose(x: Tensor, mask: Tensor, tables: SamplingTables, row: int, position: int) -> int:  # both [vocab]
    temperature, top_p, min_p, presence, frequency, repetition = tables.floats[row].tolist()
    seed, top_k, _, biases = tables.ints[row].tolist()
    x[tables.bias_tokens[row, :biases]] += tables.bias_values[row, :biases]
    penalised = presence or frequency or repetition != 1
    if penalised:
        seen = tables.seen[row]
        x = torch.where(seen == 0, x, torch.where(x > 0, x / repetition, x * repetition)).clamp(-HUGE, HUGE)
        x -= frequency * (seen // 2) + presence * (seen >= 2)
    x = x.masked_fill(~mask, -math.inf)
    if temperature:
        x = truncate((x - x.max()) / temperature, top_k, top_p, min_p)
        x = x + torch.from_numpy(gumbel(seed, position, len(x)))
    token = int(x.argmax())  # the first of equals
    tables.last_tokens.view(-1)[row] = token
    if penalised:
        tables.seen[row, token] += 2
    return token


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


def gumbel(seed: int, position: int, vocab: int) -> NDArray[np.float64]:
    start = mix(np.array([seed]).astype(np.uint64))
    key = mix(start + GOLDEN * np.array([position + 1], np.uint64))
    bits = mix(key + GOLDEN * np.arange(1, vocab + 1, dtype=np.uint64))
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52  # never 0 or 1
    return -np.log(-np.log(uniform))


def mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)
