"""The sampler picks exactly the reference's tokens, and the reference samples the right distribution."""

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from candelabra.limits import MAX_LOGIT_BIAS, MAX_LOGPROBS
from candelabra.ops.operands import SKIPPED, Picks, SamplingTables
from candelabra.ops.reference.random_inputs import on
from candelabra.ops.reference.sampling import truncate
from tests.ops.cases import REFERENCE

DEFAULTS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "min_p": 0.0,
    "presence": 0.0,
    "frequency": 0.0,
    "repetition": 1,
}
OPTIONS = {
    "greedy": {"temperature": 0},
    "plain": {},
    "hot": {"temperature": 1.7},
    "barely warm": {"temperature": 1e-30},
    "top-k": {"top_k": 5, "temperature": 3},
    "large top-k": {"top_k": 700, "temperature": 9},
    "top-p": {"top_p": 0.8, "temperature": 1.3},
    "tiny top-p": {"top_p": 1e-6},
    "min-p": {"min_p": 0.1},
    "all filters": {"top_k": 20, "top_p": 0.7, "min_p": 0.02, "temperature": 2},
    "penalties": {"presence": 1.5, "frequency": 0.4, "repetition": 1.3},
    "greedy with rewards": {"temperature": 0, "presence": -0.5, "frequency": -1, "repetition": 0.8},
    "bias": {"bias": {3: 6.0, 1000: 7.0, 17: -100.0}},
}


def from_all_logits(ops, *operands):
    ops.sample(*operands)


def sample(
    ops, logits, ranks=1, targets=None, top_k=0, logprobs=-1, bias=None, way=from_all_logits, **floats
):
    """Row r + 1 samples logits[r], with a seed and a history of its own."""
    count, vocab = logits.shape
    rows, bias = count + 1, bias or {}
    spare = [0] * (MAX_LOGIT_BIAS - len(bias))
    tables = SamplingTables(
        floats=torch.tensor([list((DEFAULTS | floats).values())] * rows),
        ints=torch.tensor([[(r - 3) * 2**50 + r, top_k, logprobs, len(bias)] for r in range(rows)]),
        bias_tokens=torch.tensor([[*bias, *spare]], dtype=torch.int32).expand(rows, -1),
        bias_values=torch.tensor([[*bias.values(), *spare]], dtype=torch.float32).expand(rows, -1),
        seen=torch.randint(6, (rows, vocab), generator=torch.Generator().manual_seed(1), dtype=torch.int32),
        last_tokens=torch.full([rows], 5, dtype=torch.int32),
    )
    picks = Picks(
        rows=torch.arange(1, rows, dtype=torch.int32),
        positions=torch.arange(count, dtype=torch.int32) * 1001,
        targets=torch.tensor(targets or [-1] * count, dtype=torch.int32),
        tokens=torch.zeros(count, 1 + MAX_LOGPROBS, dtype=torch.int32),
        logprobs=torch.zeros(count, 1 + MAX_LOGPROBS),
    )
    shard = -(-vocab // (16 * ranks)) * 16
    padded = torch.nn.functional.pad(logits, (0, ranks * shard - vocab), value=torch.nan)
    tables, picks = on(ops, tables), on(ops, picks)
    way(ops, ops.upload(padded.view(count, ranks, shard).transpose(0, 1)), tables, picks)
    return picks.tokens.cpu(), picks.logprobs.cpu(), tables.seen.cpu(), tables.last_tokens.cpu()


def check(ops, logits, **options):
    got = sample(ops, logits, **options)
    torch.testing.assert_close(got, sample(REFERENCE, logits, **options), rtol=1e-5, atol=1e-5)
    return got


@pytest.mark.parametrize("options", OPTIONS)
def test_sample(ops, options):
    check(ops, torch.randn(12, 1003) * 2, ranks=3, logprobs=3, **OPTIONS[options])


@pytest.mark.parametrize("options", ["greedy", "top-k", "large top-k", "top-p"])
def test_sample_among_equal_logits(ops, options):
    check(ops, (torch.randn(8, 1003) * 2).round(), logprobs=MAX_LOGPROBS, **OPTIONS[options])


@pytest.mark.parametrize("options", [{"top_k": 20, "top_p": 0.95}, {"top_p": 0.9}], ids=["Qwen's", "top-p"])
def test_sample_from_the_real_vocabulary(ops, options):
    check(ops, torch.randn(2, 248_320) * 3, ranks=4, **options)


def test_scoring_reports_the_target_and_changes_no_history(ops):
    logits = torch.randn(3, 500)
    tokens, logprobs, _, last_tokens = check(ops, logits, targets=[499, 0, -1], logprobs=0, presence=1.0)
    assert tokens[:2, 0].tolist() == [499, 0]
    assert logprobs[0, 0] == pytest.approx(logits[0].log_softmax(0)[499].item(), abs=1e-5)
    assert last_tokens[1:3].tolist() == [5, 5]


def test_a_skipped_pick_is_not_answered(ops):
    tokens, logprobs, _, last_tokens = check(ops, torch.randn(2, 500), targets=[SKIPPED, -1], logprobs=2)
    assert not tokens[0].any() and not logprobs[0].any() and last_tokens[1] == 5


def test_a_greedy_token_has_exactly_the_top_logprob(ops):
    _, logprobs, _, _ = check(ops, torch.randn(4, 500), temperature=0, logprobs=1)
    assert torch.equal(logprobs[:, 0], logprobs[:, 1])


def test_a_row_that_is_not_finite_fails_alone(ops):
    logits = torch.randn(4, 500)
    logits[0, 499], logits[1, 7], logits[2, 256] = torch.nan, torch.inf, -torch.inf
    tokens, *_ = check(ops, logits, top_p=0.9, logprobs=2)
    assert (tokens[:, 0] == -1).tolist() == [True, True, True, False]


def test_penalties_that_overflow_still_give_a_token(ops):
    tokens, *_ = sample(ops, torch.randn(4, 500) * 9, repetition=2e-38, top_p=0.9, top_k=50)
    assert ((tokens[:, 0] >= 0) & (tokens[:, 0] < 500)).all()


def test_the_reference_samples_the_softmax():
    logits = torch.tensor([2.0, 1.0, 0.0, -1.0, 1.5])
    tokens, *_ = sample(REFERENCE, logits.expand(3000, -1), temperature=1.5)
    expected = (logits / 1.5).softmax(0) * 3000
    chi_square = ((tokens[:, 0].bincount() - expected) ** 2 / expected).sum()
    assert chi_square < 18.5  # one in a thousand, at four degrees of freedom


@pytest.mark.parametrize("seed", range(5))
def test_the_reference_filters_as_transformers_does(seed):
    torch.manual_seed(seed)
    logits = torch.randn(1, 300) * 2
    wanted = logits = logits - logits.max()
    for warper in MinPLogitsWarper(0.01), TopKLogitsWarper(25), TopPLogitsWarper(0.85):
        wanted = warper(None, wanted)
    assert torch.equal(truncate(logits[0], 25, 0.85, 0.01), wanted[0])
