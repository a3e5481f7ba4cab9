"""Under a small top-k, ranks exchange candidates in place of logits, and replies stay as they were."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from llguidance import LLMatcher

from candelabra.comm.messages import Constraint, Sampling
from candelabra.limits import MAX_CANDIDATES
from candelabra.ops.operands import CANDIDATE_WORDS
from candelabra.runtime.request import Request
from testkit.small_models import small
from tests.daemon.two_ranks import serve_as_rank

FEW = dict.fromkeys((64, 65, 250), 30.0)  # of both ranks. They make a random model repeat itself
GRAMMAR = Constraint(grammar=LLMatcher.grammar_from_regex("(ab|cab)+"), stop_tokens=(258,))
SMALL_TOP_K = [
    {"temperature": 0},
    {"temperature": 0, "logit_bias": FEW},
    {"temperature": 2, "top_k": 20, "top_p": 0.95, "min_p": 0.05},
    {"temperature": 5, "top_k": MAX_CANDIDATES},
    {
        "top_k": 3,
        "logit_bias": FEW,
        "presence_penalty": 1,
        "frequency_penalty": 0.3,
        "repetition_penalty": 1.05,
    },
    {"temperature": 3, "top_k": 20, "constraint": GRAMMAR},
]
NO_SMALL_TOP_K = [{"top_p": 0.9, "logit_bias": FEW}, {"temperature": 5, "top_k": MAX_CANDIDATES + 1}]


def requests(options):
    samplings = [Sampling(seed=seed, logprobs=3, **each) for seed, each in enumerate(options)]
    return [Request(prompt=[64, 65, 250, 64, 65], sampling=sampling, max_tokens=12) for sampling in samplings]


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Runs rank 0 here and rank 1 in another process, and holds them to the same outputs."""

    def on_two_ranks(folder, options, **how):
        arguments = folder, tmp_path_factory.mktemp("ranks"), requests(options)
        other = pool.submit(serve_as_rank, 1, *arguments, **how)
        own = serve_as_rank(0, *arguments, **how)
        assert own == other.result()
        return own

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield on_two_ranks


def tokens(outputs):
    return [[(o.token, [token for token, _ in o.logprobs.top]) for o in reply] for reply in outputs]


def logprobs(outputs):
    return torch.tensor(
        [[o.logprobs.chosen, *dict(o.logprobs.top).values()] for reply in outputs for o in reply]
    )


@pytest.mark.parametrize("transport", ["gloo", "shared memory"])
def test_replies_are_those_of_whole_logits(small_qwen, serve, transport):
    options = SMALL_TOP_K + NO_SMALL_TOP_K
    got, _ = serve(small_qwen.folder, options, transport=transport, drafts=3)
    assert 0 < sum(reply[-1].accepted for reply in got) < sum(reply[-1].drafted for reply in got)
    wanted, _ = serve(small_qwen.folder, options, transport=transport, whole_logits=True)
    assert tokens(got) == tokens(wanted)
    torch.testing.assert_close(logprobs(got), logprobs(wanted), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_row_takes_under_16_kb_in_place_of_a_megabyte(serve, tmp_path):
    folder = small.plain(tmp_path, "qwen3", vocab_size=248_320, tie_word_embeddings=True).folder
    [size] = serve(folder, SMALL_TOP_K[:5])[1]
    assert 4 * size < 16_000  # so on eight ranks too
    assert max(serve(folder, NO_SMALL_TOP_K[1:])[1]) == 4 * 248_320


def test_drafts_gather_no_logits_either(small_qwen, serve):
    outputs, sizes = serve(small_qwen.folder, SMALL_TOP_K, drafts=3)
    assert sum(reply[-1].drafted for reply in outputs)
    assert sizes == {2 * 4 * CANDIDATE_WORDS}
