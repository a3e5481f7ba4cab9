"""A reply is the same, to the last bit of every logprob, whatever else the server does."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from candelabra.comm.messages import Constraint, Sampling
from candelabra.ops.cpu.backend import CpuOps
from candelabra.ops.cpu.library import usable_isas
from candelabra.runtime.request import Request
from testkit.server.local_rank import Local, load_model

# Only these can be sampled, so that a random model repeats itself and its drafts are often right.
FEW = dict.fromkeys((64, 65, 66), 30.0)
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "logit_bias": FEW},
    {"temperature": 6, "logit_bias": dict.fromkeys(FEW, 100.0), "top_k": 3},
    {"temperature": 2, "logit_bias": FEW, "top_p": 0.9, "min_p": 0.05},
    {"logit_bias": FEW, "presence_penalty": 1, "frequency_penalty": 0.3, "repetition_penalty": 1.05},
    {
        "temperature": 3,
        "constraint": Constraint(grammar=LLMatcher.grammar_from_regex("(ab|cab)+"), stop_tokens=(258,)),
    },
]


def make_requests():
    rng, requests = random.Random(0), []
    text = rng.choices(list(FEW), k=70)
    for index, length in enumerate([1, 2, 15, 16, 17, 31, 32, 33, 47, 48, 64, 70]):
        sampling = Sampling(seed=index, logprobs=1, **OPTIONS[index % len(OPTIONS)])
        prompt = text[: length // 2] + (
            text[length // 2 : length] if index % 2 else rng.choices(text, k=length - length // 2)
        )
        stops = frozenset([258, 66][: 1 + (index == 8)])
        requests.append(Request(prompt=prompt, sampling=sampling, max_tokens=20, stop_tokens=stops))
    return requests


REQUESTS = make_requests()


def replies(outputs):
    return [[(output.token, output.logprobs) for output in reply] for reply in outputs]


@pytest.fixture(scope="module")
def model(small_qwen):
    return load_model(small_qwen.folder, CpuOps(1, usable_isas()[0]), drafts=3)


@pytest.fixture(scope="module")
def headless(small_qwen):
    return load_model(small_qwen.folder, CpuOps(2, usable_isas()[0]))


@pytest.fixture(scope="module")
def alone(small_qwen, headless):
    plain = Local(headless, small_qwen.folder, caching=False, max_num_batched_tokens=128)
    return replies(plain.serve(request)[0] for request in REQUESTS)


@settings(max_examples=12)
@given(
    seqs=st.integers(1, 6),
    chunk=st.sampled_from([6, 16, 33, 128]),
    pages=st.sampled_from([6, 9, 64]),
    drafts=st.sampled_from([3, 1, 0]),
    lookups=st.sampled_from([8, 2, 0]),
    caching=st.booleans(),
    runs_ahead=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_crowds_caches_chunks_preemption_and_drafts_change_nothing(
    small_qwen, model, alone, seqs, chunk, pages, runs_ahead, seed, **options
):
    rng, model.ops.asynchronous = random.Random(seed), runs_ahead
    limits = {"max_num_seqs": seqs, "max_num_batched_tokens": chunk, "max_model_len": 96, "pages": pages}
    local = Local(model, small_qwen.folder, **options, **limits)
    order = rng.choices(range(len(REQUESTS)), k=8)
    left = [local.scheduler.add(rng.choice(REQUESTS)) for _ in range(2)]
    for _ in range(rng.randrange(12)):
        local.tick()
    local.scheduler.end(left[0])
    assert replies(local.serve(*(REQUESTS[i] for i in order))) == [alone[i] for i in order]


@pytest.mark.parametrize("drafter", ["mtp", "lookup"])
def test_these_requests_meet_right_drafts_wrong_drafts_and_preemption(
    small_qwen, model, headless, alone, drafter
):
    model, options = (model, {"drafts": 3}) if drafter == "mtp" else (headless, {"lookups": 8})
    local = Local(model, small_qwen.folder, max_model_len=96, pages=7, **options)
    outputs = local.serve(*REQUESTS * 2)
    assert replies(outputs) == alone * 2
    assert local.scheduler.preemptions
    assert 20 < sum(reply[-1].accepted for reply in outputs) < sum(reply[-1].drafted for reply in outputs)


def test_picks_beyond_the_fine_buckets_are_padded_and_tiled(small_qwen, headless, alone, monkeypatch):
    monkeypatch.setattr(headless.ops, "logit_rows", 70)  # as on a card, it is more than the fine buckets
    local = Local(headless, small_qwen.folder, max_num_seqs=96, max_num_batched_tokens=512, pages=512)
    assert replies(local.serve(*REQUESTS * 8)) == alone * 8
