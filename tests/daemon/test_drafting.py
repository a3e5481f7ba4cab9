"""What is drafted, and when drafting stops."""

import random
import time

from candelabra.comm.messages import StepResult
from candelabra.daemon.speculation.acceptance import NgramAcceptance
from candelabra.daemon.speculation.ngram import NgramDrafter
from candelabra.daemon.speculation.ngram_index import NgramIndex
from candelabra.runtime.scheduling.draft_cost import DraftCostModel


def lookup_after(tokens, acceptance=None):
    lookup = NgramDrafter(tokens, acceptance or NgramAcceptance(), max_drafts=8)
    lookup.search()
    return lookup


def test_the_longest_match_wins_over_the_latest():
    assert lookup_after([1, 2, 3, 4, 50, 51, 9, 3, 4, 60, 1, 2, 3, 4]).drafts(2, 0) == [50, 51]


def test_a_loop_is_continued_past_the_end_of_the_text():
    assert lookup_after([248_000, 0xD800, 7] * 3).drafts(5, 0) == [248_000, 0xD800, 7, 248_000, 0xD800]


def test_a_copy_is_found_again_after_an_edit():
    lookup = lookup_after([*range(100), *range(40)])
    for token in 999, 41, 42:
        lookup.append(token)
        lookup.search()
    assert lookup.drafts(3, 0) == [43, 44, 45]


def test_matches_of_a_length_that_keeps_failing_stop_being_drafted():
    acceptance, short, long = NgramAcceptance(), [*range(100), *range(5)], [*range(100), *range(40)]
    assert lookup_after(short, acceptance).drafts(8, 0.5)
    lookup = lookup_after([0], acceptance)
    for token in random.Random(0).choices(range(4), k=2000):  # any match in this is chance
        lookup.append(token)
        lookup.search()
    assert not lookup_after(short, acceptance).drafts(8, 0.5)
    assert len(lookup_after(long, acceptance).drafts(8, 0.5)) == 8


def test_an_index_finds_the_same_whether_it_was_built_at_once_or_grew():
    tokens = random.Random(0).choices(range(6), k=1500)  # enough for the table to be built again
    grown = NgramIndex([])
    for length, token in enumerate(tokens, 1):
        grown.append(token)
        if length < 20 or length % 97 == 0:
            assert grown.earlier_ends() == NgramIndex(tokens[:length]).earlier_ends()


def test_a_token_costs_the_same_at_any_length_of_context():
    rng = random.Random(0)

    def cpu_seconds(context):
        lookup, rounds = lookup_after(rng.choices(range(50_000), k=context)), []
        for _ in range(5):
            began = time.thread_time()
            for token in rng.choices(range(50_000), k=1000):
                lookup.append(token)
                lookup.search()
            rounds.append(time.thread_time() - began)
        return min(rounds)

    assert cpu_seconds(260_000) < 5 * cpu_seconds(100)


def simulate(acceptance, cost_of_a_draft):
    """Tokens a second with drafts above the threshold, over those without."""
    costs, rng, tokens, seconds, depths = DraftCostModel(), random.Random(0), 0, 0.0, []
    for _ in range(3000):
        depths.append(sum(acceptance**depth > costs.threshold(1) for depth in range(1, 9)))
        accepted = next((i for i in range(depths[-1]) if rng.random() > acceptance), depths[-1])
        took = (1 + cost_of_a_draft * depths[-1]) * rng.uniform(0.95, 1.05)
        costs.observe(StepResult(0, [], [], [depths[-1]], [accepted], seconds=took))
        tokens, seconds = tokens + 1 + accepted, seconds + took
    return tokens / seconds


def best(acceptance, cost):
    return max(sum(acceptance**i for i in range(depth + 1)) / (1 + cost * depth) for depth in range(9))


def test_the_threshold_finds_about_the_best_depth():
    for acceptance, cost in (0.9, 0.05), (0.8, 0.2), (0.5, 0.1), (0.95, 0.5):
        assert simulate(acceptance, cost) > 0.93 * best(acceptance, cost)


def test_drafts_that_lose_are_switched_off():
    for acceptance, cost in (0.6, 0.9), (0.3, 0.5), (0.9, 1.2):
        assert simulate(acceptance, cost) > 0.97
