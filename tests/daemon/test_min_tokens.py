"""A reply has its least length exactly, whatever else the rank does."""

import pytest
from llguidance import LLMatcher

from candelabra.comm.messages import Constraint, Sampling
from candelabra.ops.cpu.backend import CpuOps
from candelabra.ops.cpu.library import usable_isas
from candelabra.runtime.request import Request
from testkit.server.local_rank import Local, load_model

STOP, OTHER = 66, 64
LENGTHS = [39, 38, 37, 0, 1, 2, 3, 4, 5, 9]


def request(least, **constraint):
    """The model stops as soon as it may, and until then repeats one token, which is easy to draft."""
    constraint = Constraint(stop_tokens=(STOP,), min_tokens=least, **constraint)
    sampling = Sampling(temperature=0, logit_bias={STOP: 100.0, OTHER: 50.0}, constraint=constraint)
    prompt = [least, *[OTHER] * 9]
    return Request(prompt=prompt, sampling=sampling, max_tokens=40, stop_tokens=frozenset([STOP]))


def tokens(outputs):
    return [[output.token for output in reply] for reply in outputs]


@pytest.fixture(scope="module")
def model(small_qwen):
    return load_model(small_qwen.folder, CpuOps(1, usable_isas()[0]), drafts=3)


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("drafter", [{}, {"drafts": 3}, {"lookups": 8}], ids=str)
def test_the_stop_token_comes_right_after_the_least_length(small_qwen, model, drafter, runs_ahead):
    model.ops.asynchronous = runs_ahead
    local = Local(model, small_qwen.folder, max_model_len=96, pages=7, **drafter)
    outputs = local.serve(*map(request, LENGTHS))
    assert tokens(outputs) == [[OTHER] * least + [STOP] for least in LENGTHS]
    assert local.scheduler.preemptions
    assert any(reply[-1].drafted for reply in outputs) == bool(drafter)


def test_the_count_goes_on_after_a_restart_of_the_ranks(small_qwen, model):
    local = Local(model, small_qwen.folder)
    seq = local.scheduler.add(request(9))
    while len(seq.tokens) < len(seq.request.prompt) + 5:
        local.run_one_step()
    local.scheduler.rewind()
    local.scheduler.resize(local.scheduler.capacity)
    local.runner = Local(model, small_qwen.folder).runner
    while not seq.is_finished:
        local.tick()
    assert seq.tokens[len(seq.request.prompt) :] == [OTHER] * 9 + [STOP]


def test_a_grammar_goes_on_while_it_can_and_then_may_end_the_reply(small_qwen, model):
    grammar = LLMatcher.grammar_from_regex("a{1,6}")
    outputs = Local(model, small_qwen.folder).serve(*(request(least, grammar=grammar) for least in (0, 4, 9)))
    assert [len(reply) - 1 for reply in outputs] == [1, 4, 6]


def test_no_step_waits_for_a_mask_once_the_reply_is_long_enough(small_qwen, model):
    local = Local(model, small_qwen.folder)
    seq = local.scheduler.add(request(3))
    constrained = {}  # by the length of the reply before the step
    while not seq.is_finished:
        length = len(seq.tokens) - len(seq.request.prompt)
        step = local.runner.launch(local.scheduler.schedule())
        local.scheduler.complete(step.result)
        constrained[length] = step.spans[0].row.is_constrained
    assert constrained == {0: True, 1: True, 2: True, 3: False}
