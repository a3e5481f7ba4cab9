"""Many labels hold up nobody else."""

import pytest

from candelabra.comm.messages import Capacity, Sampling
from candelabra.runtime.request import Request
from tests.runtime.rank import VOCAB
from tests.runtime.test_scheduler import World, text


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_step_has_no_more_labels_than_room_for_tokens(is_cached):
    world = World(Capacity(VOCAB, 100, 32, 64, 200, 0))
    prompts = [text(20, seed) for seed in range(30)]
    for prompt in prompts * is_cached:
        world.serve(prompt)
    labels, rank_run, steps = tuple(range(60)), world.rank.run, []
    world.rank.run = lambda step: (steps.append(step), rank_run(step))
    options = {"sampling": Sampling(logprobs=0), "max_tokens": 1}
    seqs = [world.scheduler.add(Request(prompt=prompt, labels=labels, **options)) for prompt in prompts]
    other = world.scheduler.add(Request(prompt=text(20, 99), key=b"other", owner=b"other", **options))
    world.drain()
    assert all(len(world.outputs[seq][0].logprobs.top) == len(labels) for seq in seqs)
    assert max(sum(advance.labels for advance in step.advances) for step in steps) <= 64 + 2 * len(labels)
    assert any(advance.samples and advance.tokens == other.request.prompt for advance in steps[0].advances)
