"""How memory is divided when a model has window groups."""

import random

import pytest
from msgspec.structs import replace

from candelabra.arithmetic import ceil_div
from candelabra.comm.messages import window_pages_for_one
from candelabra.daemon.memory.cache_split import LEAST_CONTEXT, CacheCosts, desired_limits, fit
from candelabra.errors import CandelabraError
from candelabra.limits import PAGE
from candelabra.settings import Settings

SETTINGS = Settings(model="")
DESIRED = desired_limits(SETTINGS, vocab=9, context=32768, seqs=8, tokens=64)


def test_one_sequence_always_fits_and_the_budget_holds_unless_it_needs_more():
    rng = random.Random(0)
    for _ in range(2000):
        window, asked = rng.choice([20, 1024, 4096, 50000]), rng.choice([None, 3000])
        page, slot = rng.choice([0, rng.randint(1, 50)]), rng.choice([0, rng.randint(1, 5000)])
        costs, budget = CacheCosts(page, slot, rng.randint(1, 50), (window,)), int(10 ** rng.uniform(2, 6.5))
        settings = replace(SETTINGS, max_model_len=asked)
        capacity = fit(settings, desired_limits(settings, 9, 32768, 8, 64), costs, budget)
        context_pages = ceil_div(capacity.max_model_len, PAGE)
        assert capacity.max_model_len >= (asked or LEAST_CONTEXT)
        assert capacity.pages >= context_pages
        assert capacity.pages >= capacity.window_pages >= min(context_pages, window_pages_for_one(window))
        one = costs.null_entries + slot + costs.of_sequence(ceil_div(asked or LEAST_CONTEXT, PAGE))
        assert costs.total(capacity) <= max(budget, one)
        # In the same memory, the context is never shorter than it would be if no page left a window.
        unwindowed = fit(settings, DESIRED, CacheCosts(page + costs.window_page, slot), budget)
        if capacity.slots == unwindowed.slots:
            assert capacity.max_model_len >= min(unwindowed.max_model_len, asked or 32768)


@pytest.mark.parametrize("page", [0, 1, 100], ids=["only windows", "mostly windows", "few windows"])
def test_with_plenty_of_memory_all_groups_have_equally_many_pages(page):
    capacity = fit(SETTINGS, DESIRED, CacheCosts(page, 0, 10, (1024,)), (page + 10) * (1 + DESIRED.pages))
    assert capacity.pages == capacity.window_pages == DESIRED.pages


def test_a_window_of_memory_serves_the_whole_context():
    costs = CacheCosts(0, 0, 1000, (1024,))
    enough = replace(SETTINGS, max_model_len=32768, cache_memory=(1 + window_pages_for_one(1024)) * 1000)
    assert fit(enough, DESIRED, costs, 0).max_model_len == 32768
    with pytest.raises(CandelabraError, match="try --max-model-len 784,"):
        fit(replace(enough, cache_memory=50 * 1000), DESIRED, costs, 0)
