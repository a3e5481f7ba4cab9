"""From candidates, every backend answers as the reference does from the whole logits."""

import pytest
import torch

from candelabra.limits import MAX_CANDIDATES, MAX_LOGPROBS
from candelabra.ops.cuda.self_check.sampling import sample_as_all_ranks
from candelabra.ops.operands import SKIPPED
from tests.ops.cases import REFERENCE
from tests.ops.test_sample import sample

OPTIONS = {
    "greedy": {"temperature": 0},
    "top-1": {"top_k": 1},
    "top-k": {"top_k": 5, "temperature": 3},
    "largest top-k": {"top_k": MAX_CANDIDATES, "temperature": 9},
    "barely warm": {"top_k": 20, "temperature": 1e-30},
    "top-p": {"top_k": 40, "top_p": 0.8, "temperature": 4},
    "tiny top-p": {"top_k": 20, "top_p": 1e-6},
    "min-p": {"top_k": 50, "min_p": 0.4, "temperature": 2},
    "all filters": {"top_k": 20, "top_p": 0.7, "min_p": 0.02, "temperature": 2},
    "penalties": {"top_k": 20, "presence": 1.5, "frequency": 0.4, "repetition": 1.3},
    "penalties that overflow": {"top_k": 20, "repetition": 2e-38, "top_p": 0.9},
    "greedy with rewards": {"temperature": 0, "presence": -0.5, "frequency": -1, "repetition": 0.8},
    "bias": {"top_k": 3, "bias": {3: 6.0, 1000: 7.0, 17: -100.0}},
}
one_and_three_ranks = pytest.mark.parametrize("ranks", [1, 3])


def check(ops, logits, **options):
    """The reference's own candidates are held to its whole logits too."""
    wanted = sample(REFERENCE, logits, **options)
    for backend in REFERENCE, ops:
        got = sample(backend, logits, way=sample_as_all_ranks, **options)
        torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-5)
    return got


@one_and_three_ranks
@pytest.mark.parametrize("options", OPTIONS)
def test_every_option(ops, options, ranks):
    check(ops, torch.randn(6, 1003) * 2, ranks=ranks, logprobs=2, **OPTIONS[options])


@one_and_three_ranks
@pytest.mark.parametrize("options", ["greedy", "top-1", "top-k", "largest top-k", "top-p"])
def test_ties_with_the_kth_token_all_stay_however_many(ops, options, ranks):
    logits = (torch.randn(8, 1003) * 2).round()
    logits[4:] = 0
    logits[5:, 100], logits[6:, 900] = 20, 19  # whether top-p stops at these depends on the count of zeros
    logits[7, ::2] *= -1
    check(ops, logits, ranks=ranks, **OPTIONS[options])


@one_and_three_ranks
def test_equal_alternatives_come_in_the_order_of_their_tokens(ops, ranks):
    check(ops, (torch.randn(2, 1003) * 2).round(), ranks=ranks, logprobs=MAX_LOGPROBS, top_k=5)


@pytest.mark.parametrize("sign", [1, -1], ids=["rising", "falling"])
def test_sorted_logits(ops, sign):
    """The best then lie together, so a bound from the peaks of segments lets nearly all tokens through."""
    check(ops, sign * torch.linspace(0, 1, 3000).expand(3, -1), top_k=MAX_CANDIDATES)


def test_a_rank_with_fewer_tokens_than_top_k_or_the_alternatives(ops):
    check(ops, torch.randn(4, 35), ranks=3, top_k=30, logprobs=MAX_LOGPROBS)


@pytest.mark.parametrize("ranks", [1, 8])
def test_the_real_vocabulary(ops, ranks):
    logits = torch.randn(2, 248_320) * 3
    logits[1, :2000] += 6  # as in a real model, where common tokens have low ids
    check(ops, logits, ranks=ranks, top_k=20, top_p=0.95, temperature=3)


@one_and_three_ranks
def test_scoring_and_skipping(ops, ranks):
    targets = [499, 0, -1, SKIPPED, 176]
    tokens, *_ = check(
        ops, torch.randn(5, 500), ranks=ranks, targets=targets, logprobs=1, top_k=1, presence=1.0
    )
    assert tokens[[0, 1, 3, 4], 0].tolist() == [499, 0, 0, 176]


@one_and_three_ranks
@pytest.mark.parametrize("logprobs", [-1, 2])
def test_a_row_that_is_not_finite_on_any_rank_fails_alone(ops, ranks, logprobs):
    logits = torch.randn(4, 500)
    logits[0, 499], logits[1, 7], logits[2, 256] = torch.nan, torch.inf, -torch.inf
    tokens, *_ = check(ops, logits, ranks=ranks, top_k=20, logprobs=logprobs)
    assert (tokens[:, 0] == -1).tolist() == [True, True, True, False]


@pytest.mark.parametrize("top_k", [0, MAX_CANDIDATES + 1])
def test_a_draft_without_a_small_top_k_gets_the_largest(ops, top_k):
    logits = torch.randn(8, 1003)
    got = sample(ops, logits, ranks=3, top_k=top_k, temperature=9, way=sample_as_all_ranks)
    assert torch.equal(got[0], sample(REFERENCE, logits, top_k=MAX_CANDIDATES, temperature=9)[0])
