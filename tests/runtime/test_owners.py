"""Owners who send the same prompts and images share nothing, while each still gains from its own."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from candelabra.comm.messages import Capacity, Image
from candelabra.runtime.request import Picture, Request
from candelabra.runtime.scheduling.page import common_length
from tests.runtime.rank import VOCAB, reply_to
from tests.runtime.test_scheduler import CONTEXT, World, random_request, roomy, text

OWNERS = b"alice", b"carol", b"trent"
PICTURES = [Picture(bytes([shade]), 2, 3, 1000 + shade) for shade in range(2)]
KINDS = pytest.mark.parametrize("slots", [0, 12], ids=["attention", "hybrid"])


class Audited(World):
    """Its rank objects to another owner's page or slot. This adds images, and counts what is shared."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.shared, self._image_owner = Counter(), None

    def send(self):
        step = super().send()
        for chunk in step.image_chunks if step else ():
            owner = self.rank.rows[chunk.row].admit.owner
            if chunk.pixels is None:
                assert owner == self._image_owner
                self.shared["images"] += 1
            self._image_owner = owner
        for seq, leader in self.scheduler._admission._leaders._leaders.items():
            assert leader.seq.request.owner == seq.request.owner
            self.shared["prefills"] += 1
        return step

    def add(self, request):
        return self.scheduler.add(request)


def contents(seq):
    """The tokens, with each image's identity, and with nothing of the owner."""
    tokens = seq.request.prompt + seq.tokens[len(seq.request.prompt) :]
    for image, picture in seq.request.images:
        tokens[image.start] = picture.key
    return tokens


def borrowed_request(rng, seqs):
    """It starts as an earlier one of any owner does."""
    request = random_request(
        rng, [[], *(seq.request.prompt + seq.tokens[len(seq.request.prompt) :] for seq in seqs)]
    )
    images = [(Image(start, 2, 3), rng.choice(PICTURES)) for start in (0, 20) if rng.random() < 0.3]
    fitting = tuple(pair for pair in images if pair[0].end < len(request.prompt))
    for image, _ in fitting:
        request.prompt[image.start : image.end] = [0] * 6  # the placeholder
    return replace(request, owner=rng.choice(OWNERS), images=fitting)


@KINDS
def test_no_hit_and_no_work_crosses_between_owners(slots):
    shared = Counter()
    for seed in range(25):
        rng, seqs = random.Random(seed), []
        capacity = Capacity(VOCAB, CONTEXT, 4, rng.randint(4, 50), rng.randint(6, 30), slots, image_tokens=6)
        world = Audited(capacity, seed, drafts=rng.choice([0, 4]))
        for action in rng.choices(["add", "abort", "send", "receive"], [6, 1, 20, 20], k=200):
            if action == "add":
                seqs.append(world.add(borrowed_request(rng, seqs)))
            elif action != "abort":
                getattr(world, action)()
            elif seqs:
                world.scheduler.end(rng.choice(seqs))
        world.drain()
        for seq in seqs:
            own = [other for other in seqs if other is not seq and other.request.owner == seq.request.owner]
            assert (seq.num_cached_tokens or 0) <= max(
                (common_length(contents(seq), contents(o)) for o in own), default=0
            )
            replied = [output.token for output in world.outputs[seq]]
            assert replied == reply_to(seq.request, CONTEXT)[: len(replied)]
        shared += world.shared + Counter(
            hits=sum((seq.num_cached_tokens or 0) > 16 for seq in seqs),
            preemptions=world.scheduler.preemptions,
        )
    assert all(shared[kind] >= 5 for kind in ("hits", "prefills", "images", "preemptions")), shared


@KINDS
def test_what_an_owner_sees_does_not_depend_on_what_another_sent(slots):
    """This covers branch points too: a hybrid model saves its state where it has seen two prompts part."""
    start = text(100, 0)

    def probe(secret):
        world = World(roomy(slots, seqs=2))
        world.serve(*([*secret, turn, *text(40, turn)] for turn in range(2)), owner=b"alice")
        seqs = [world.serve([*start, turn, *text(40, turn)], owner=b"carol")[0] for turn in range(3)]
        return [(seq.num_cached_tokens, seq.miss_reason, seq.marks) for seq in seqs]

    assert probe(start) == probe(start[:60] + text(40, 1)) == probe(text(100, 2))
    assert probe(start)[-1][0] == len(start)


@KINDS
def test_prompts_that_arrive_together_are_computed_once_for_each_owner(slots):
    world = World(roomy(slots))
    for owner in OWNERS * 2:
        world.scheduler.add(Request(prompt=text(200, 0), max_tokens=1, owner=owner))
    world.drain()
    assert world.rank.computed == len(OWNERS) * (200 + 1)
