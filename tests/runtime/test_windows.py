"""Cache groups that keep only a window. The rank checks every entry that a kernel could read."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from candelabra.comm.messages import NOT_FINITE, Capacity, Sampling, window_pages_for_one
from candelabra.limits import PAGE
from candelabra.runtime.request import Request
from tests.runtime.rank import VOCAB, reply_to
from tests.runtime.test_scheduler import World, check_random_traffic, roomy, text

CONTEXT = 20 * PAGE
WINDOW = 40
WINDOWS = st.sampled_from([(1,), (PAGE,), (PAGE + 1,), (WINDOW,), (5, 70)])


def long_request(rng, earlier):
    start = rng.choice(earlier)
    start = start[: rng.choice([len(start), rng.randint(0, len(start))])]
    prompt = (start + text(rng.choice([0, 3, 40, 170]), rng.random()))[: CONTEXT - 1] or [0]
    return Request(
        prompt=prompt,
        sampling=Sampling(seed=rng.randrange(2), logprobs=0),
        max_tokens=rng.choice([1, 2, 9, 60]),
        stop_tokens=frozenset(rng.sample(range(VOCAB), rng.random() < 0.3)),
        score_prompt=rng.random() < 0.1,
        marks=tuple(rng.choices(range(1, len(prompt) + 1), k=rng.randrange(3))),
    )


@st.composite
def capacities(draw):
    """The window groups are mostly too small for one whole sequence."""
    seqs, windows = draw(st.integers(1, 5)), draw(WINDOWS)
    return Capacity(
        VOCAB,
        CONTEXT,
        seqs,
        max_num_batched_tokens=draw(st.sampled_from([33, 64, 300])),
        pages=draw(st.sampled_from([20, 30, 200])),
        slots=draw(st.sampled_from([0, 0, seqs, seqs + 6])),
        window_pages=window_pages_for_one(max(windows)) + draw(st.sampled_from([0, 0, 3, 12])),
        windows=windows,
    )


def tight(window_pages=None):
    return replace(roomy(), windows=(WINDOW,), window_pages=window_pages or window_pages_for_one(WINDOW))


@settings(max_examples=50)
@given(capacities(), st.sampled_from([True, True, False]), st.sampled_from([0, 1, 8]), st.integers(0, 2**32))
def test_every_request_gets_its_reply_and_all_memory_comes_back(capacity, caching, drafts, seed):
    check_random_traffic(capacity, caching, drafts, seed, long_request)


@settings(max_examples=15)
@given(capacities(), st.sampled_from([0, 8]), st.integers(0, 2**32))
def test_with_equally_many_pages_in_all_groups_windows_change_no_decision(capacity, drafts, seed):
    def decisions(**changes):
        world = check_random_traffic(replace(capacity, **changes), True, drafts, seed, long_request)
        return list(world.outputs.values()), world.rank.computed, world.scheduler.preemptions

    assert decisions(window_pages=capacity.pages) == decisions(window_pages=0, windows=())


@pytest.mark.parametrize("caching", [True, False])
def test_a_long_sequence_holds_little_more_than_its_window(caching):
    world = World(tight(window_pages=100), prefix_cache=caching)
    seq = world.scheduler.add(Request(prompt=text(1000, 0), max_tokens=100))
    [pool], held = world.scheduler.cache.prefixes.window_pools, []
    while not seq.is_finished:
        world.send()
        world.receive()
        held.append(100 - pool.spare_pages)
    assert max(held) == 4  # 40 tokens can lie in that many


def test_a_full_window_group_preempts_the_youngest():
    world = World(tight())
    seqs = world.serve(*(text(3, seed) for seed in range(5)), max_tokens=80)
    assert world.scheduler.preemptions
    for seq in seqs:
        assert [output.token for output in world.outputs[seq]] == reply_to(seq.request, CONTEXT)


def test_a_long_prompt_leaves_the_windows_of_other_conversations_and_of_its_marks():
    world, system = World(tight(window_pages=40)), text(200, 0)
    [chat] = world.serve(text(300, 1))
    world.serve([*system, *text(1500, 2)], marks=(len(system),))
    assert world.serve([*chat.tokens, 0])[0].num_cached_tokens == len(chat.tokens) - 1
    assert world.serve([*system, *text(9, 3)])[0].num_cached_tokens >= len(system)


def test_a_window_that_was_evicted_is_computed_again_and_then_found():
    world, document = World(tight(window_pages=30)), text(1500, 0)
    world.serve(document)
    other = [token for token in range(VOCAB) if token != document[700]]
    first, second = (world.serve([*document[:700], token, 0])[0] for token in other[:2])
    assert first.num_cached_tokens < 700 and "700 tokens match" in first.miss_reason
    assert second.num_cached_tokens == 700


def test_nan_in_a_window_that_was_computed_again_is_not_found():
    world, document = World(tight(window_pages=30)), text(1500, 0)
    world.serve(document)  # all its pages are known to be finite
    bad = world.scheduler.add(Request(prompt=document[: 44 * PAGE + 1], max_tokens=1))
    while not bad.pending_samples:
        world.receive()
        world.send()
    page = world.rank.rows[bad.row].window_tables[WINDOW][43]
    world.rank.window_pages[WINDOW][page] = [None] * PAGE
    world.rank.results[-1].tokens[-1] = NOT_FINITE
    world.drain()
    assert world.serve(document[: 44 * PAGE + 1])[0].num_cached_tokens < 43 * PAGE
