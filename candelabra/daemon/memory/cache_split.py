"""Divide a rank's cache memory between KV pages and state slots."""

from dataclasses import dataclass

from msgspec.structs import replace

from candelabra.arithmetic import ceil_div
from candelabra.comm.messages import Capacity
from candelabra.errors import CandelabraError
from candelabra.limits import PAGE
from candelabra.models.cache import Entry, entry_bytes
from candelabra.settings import Settings
from candelabra.units import show_size

SPARE = 4  # with a prefix cache: slots for each running sequence, and the fewest contexts' worth of pages
LEAST_CONTEXT = 1024  # a server that memory would hold to less is of no use, unless the user says so


@dataclass(frozen=True)
class Costs:
    page: int  # bytes, over all layers
    slot: int  # 0 for a model without recurrent state

    @staticmethod
    def of(layers: list[list[Entry]]) -> "Costs":
        return Costs(entry_bytes(layers, paged=True), entry_bytes(layers, paged=False))

    def total(self, capacity: Capacity) -> int:
        return (1 + capacity.pages) * self.page + (1 + capacity.slots) * self.slot  # with the null entries


def desired_limits(settings: Settings, vocab: int, context: int, seqs: int, tokens: int) -> Capacity:
    """The limits with memory no object. `seqs` and `tokens` stand where the settings are silent."""
    if settings.max_model_len and settings.max_model_len > context:
        raise CandelabraError(
            f"--max-model-len {settings.max_model_len} is above the model's context of {context}"
        )
    context = settings.max_model_len or context
    seqs = settings.max_num_seqs or min(seqs, settings.max_num_batched_tokens or seqs)
    tokens = settings.max_num_batched_tokens or max(tokens, seqs)
    spare = SPARE if settings.prefix_cache else 1
    return Capacity(
        vocab, context, seqs, tokens, pages=max(seqs, spare) * ceil_div(context, PAGE), slots=spare * seqs
    )


def fit(settings: Settings, wished: Capacity, costs: Costs, budget: int) -> Capacity:
    """Context and concurrency shrink to fit the budget, but never below one sequence, even if that is more.

    --cache-memory replaces the budget.
    """
    shortest = PAGE if settings.cache_memory else min(wished.max_model_len, LEAST_CONTEXT)
    least = ceil_div(settings.max_model_len or shortest, PAGE) * costs.page
    smallest = least + costs.page + 2 * costs.slot
    budget = settings.cache_memory or max(budget, smallest)
    for_entries = budget - costs.page - costs.slot  # the null entries take room too
    if budget < smallest:
        context = max(0, for_entries - costs.slot) // max(costs.page, 1) * PAGE
        remedy = f"--max-model-len {context}, " if context else ""
        needed, free = show_size(smallest), show_size(budget)
        raise CandelabraError(
            f"one sequence needs {needed} of cache and {free} is at hand: "
            f"try {remedy}a larger --cache-memory or more ranks"
        )
    slots = 0
    if costs.slot:
        slots = max(1, min(wished.slots, min(for_entries // 2, for_entries - least) // costs.slot))
    pages = min(wished.pages, (for_entries - slots * costs.slot) // max(costs.page, 1))
    return replace(
        wished,
        max_model_len=min(wished.max_model_len, pages * PAGE),
        max_num_seqs=min(wished.max_num_seqs, slots or wished.max_num_seqs),
        pages=pages,
        slots=slots,
    )
