"""Sampling under a small top-k, from the few tokens of each rank that could be chosen.

Whatever top-k keeps of the vocabulary is among the k best of its rank. So ranks exchange only those, and what
logprobs need. Top-k also keeps all tokens that equal the k-th, and they can be any number. But they stay or
go together, and only the one with the most noise can win. So that one stands for them all, with their count.

Ties are found before the temperature divides the logits. So a token within a rounding error of the k-th may
be left out here, where that division would have made the two equal.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from candelabra.limits import MAX_CANDIDATES, MAX_LOGPROBS
from candelabra.ops.operands import SKIPPED, Picks, SamplingTables
from candelabra.ops.reference import sampling


class Candidates(NamedTuple):
    """The parts of [..., CANDIDATE_WORDS]. Raw logits give the logprobs, and adjusted ones the token."""

    raw_peak: Tensor  # [..., 1]
    raw_weight: Tensor  # [..., 1]: the sum of exp(raw - raw_peak); NaN if a logit is not finite
    target_raw: Tensor  # [..., 1]: of the token to score, or -inf on the ranks that lack it
    unused: Tensor
    alternatives: Tensor  # [..., MAX_LOGPROBS]: the likeliest tokens
    alternatives_raw: Tensor
    tokens: Tensor  # [..., MAX_CANDIDATES]
    counts: Tensor  # of the tokens that each stands for; 0 in an empty place
    adjusted: Tensor
    raw: Tensor

    @staticmethod
    def inside(words: Tensor) -> "Candidates":
        return Candidates(*words.split([1] * 4 + [MAX_LOGPROBS] * 2 + [MAX_CANDIDATES] * 4, dim=-1))


def find_candidates(out: Tensor, logits: Tensor, tokens: range, tables: SamplingTables, picks: Picks) -> None:
    out.fill_(-math.inf)
    for pick, target in enumerate(picks.targets.tolist()):
        if target == SKIPPED:
            continue
        own, raw = Candidates.inside(out[pick]), logits[pick, : len(tokens)]
        if not raw.isfinite().all():
            own.raw_weight.fill_(math.nan)
            continue
        own.raw_peak.fill_(raw.max())
        own.raw_weight.fill_((raw - raw.max()).exp().sum())
        if (alternatives := int(tables.ints[picks.rows[pick], 2])) > 0:
            likeliest = sampling.likeliest(raw, alternatives)
            own.alternatives[: len(likeliest)] = tokens.start + likeliest
            own.alternatives_raw[: len(likeliest)] = raw[likeliest]
        if target in tokens:
            own.target_raw.fill_(raw[target - tokens.start])
        elif target < 0:
            _keep_best(own, raw, tokens, tables, picks, pick)


def _keep_best(
    own: Candidates, raw: Tensor, tokens: range, tables: SamplingTables, picks: Picks, pick: int
) -> None:
    row = int(picks.rows[pick])
    seen = tables.seen[row].clone()
    for draft in sampling.drafts_before(tables, picks, pick):  # as if they were right
        seen[draft] += 2
    x = sampling.adjust(raw, tokens, seen, tables, picks, pick)

    kth = x.topk(min(_top_k(tables, row), len(x))).values[-1]
    above, tied = (x > kth).nonzero().flatten(), (x == kth).nonzero().flatten()
    is_greedy = tables.floats[row, 0] == 0
    luckiest = 0 if is_greedy else sampling.noise(tokens.start + tied, tables, picks, pick).argmax()
    best = torch.cat([above, tied[luckiest, None]])

    count = len(best)
    own.tokens[:count], own.adjusted[:count], own.raw[:count] = tokens.start + best, x[best], raw[best]
    own.counts.zero_()[:count] = torch.tensor([1] * len(above) + [len(tied)])


def draw_candidates(candidates: Tensor, tables: SamplingTables, picks: Picks) -> None:
    for pick in sampling.picks_to_answer(tables, picks):
        every = Candidates(*(part.flatten() for part in Candidates.inside(candidates[:, pick])))
        if every.raw_weight.isnan().any():
            picks.tokens[pick, 0] = -1
            continue
        row, token, raw = int(picks.rows[pick]), int(picks.targets[pick]), every.target_raw.max()
        if token < 0:
            places = torch.repeat_interleave(every.counts.long())  # each as often as it counts
            tokens = every.tokens[places].long()
            token = sampling.choose(every.adjusted[places], tokens, _top_k(tables, row), tables, picks, pick)
            sampling.remember(token, tables, picks, pick)
            raw = every.raw[every.tokens == token][0]
        picks.tokens[pick, 0] = token
        alternatives = int(tables.ints[row, 2])
        if alternatives >= 0:
            peak = every.raw_peak.max()
            log_total = (every.raw_weight * (every.raw_peak - peak).exp()).sum().log()
            likeliest = sampling.likeliest(every.alternatives_raw, alternatives)
            picks.tokens[pick, 1 : 1 + alternatives] = every.alternatives[likeliest]
            reported = torch.cat([raw[None], every.alternatives_raw[likeliest]])
            picks.logprobs[pick, : 1 + alternatives] = reported - peak - log_total


def _top_k(tables: SamplingTables, row: int) -> int:
    if tables.floats[row, 0] == 0:  # greedy
        return 1
    return min(int(tables.ints[row, 1]) or MAX_CANDIDATES, MAX_CANDIDATES)
