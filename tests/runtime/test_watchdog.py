"""The watch's limits, in ticks."""

import asyncio
import errno
import sys
from itertools import count

import psutil
import pytest

from candelabra.comm.messages import (
    SAMPLE,
    Admit,
    Advance,
    Constraint,
    Heartbeat,
    Image,
    ImageChunk,
    Launch,
    Sampling,
    Step,
)
from candelabra.runtime.ranks import launcher
from candelabra.runtime.ranks import watchdog as limits
from candelabra.runtime.ranks.watchdog import TICK, RankFailure, Vitals, Watchdog
from candelabra.settings import Settings


class Ranks:
    """Two of them. Unless a test says otherwise, their hearts beat and they use no CPU."""

    def __init__(self, *phases):
        self.watch, self.clock = Watchdog(2), count()
        self.phases, self.steps = list(phases or ["serving"] * 2), [0, 0]
        self.silent, self.busy, self.stopped = set(), set(), set()
        self.beat()

    def beat(self):
        for rank in {0, 1} - self.silent:
            self.watch.hear(rank, Heartbeat(self.phases[rank], 0, 0, self.steps[rank]))

    def live(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.beat()
            now = next(self.clock)
            self.watch.tick([Vitals(now * (rank in self.busy), rank in self.stopped) for rank in (0, 1)])

    def fail_after(self, seconds, match):
        self.live(seconds - TICK)
        with pytest.raises(RankFailure, match=match):
            self.live(3 * TICK)

    def send(self, tokens, start=0, targets=1, admits=()):
        self.watch.sent(
            Step(9, list(admits), [], [], [Advance(1, start, [0] * tokens, 0, [], [SAMPLE] * targets)])
        )

    def run(self, seconds, *work, **more):
        self.send(*work, **more)
        self.live(seconds)
        self.watch.done()


def test_a_dead_rank_is_noticed_at_the_next_tick():
    assert TICK < 1
    with pytest.raises(RankFailure, match="rank 1: while loading, it went"):
        Ranks("serving", "loading").watch.tick([Vitals(), Vitals(ended="it went")])


def test_idle_ranks_are_left_alone():
    Ranks().live(2 * limits.STALLED_START)


@pytest.mark.parametrize(
    ("phase", "state", "limit"),
    [
        ("serving", None, limits.SILENCE),
        ("serving", "stopped", limits.SILENCE),
        ("serving", "busy", limits.LONG_SILENCE),  # in a library that holds the GIL
        ("loading", None, limits.LONG_SILENCE),  # waiting for a disk
        ("loading", "stopped", limits.SILENCE),
    ],
)
def test_silence(phase, state, limit):
    ranks = Ranks(phase, phase)
    ranks.silent.add(1)
    if state:
        getattr(ranks, state).add(1)
    ranks.fail_after(limit, "rank 1: no heartbeat")


def test_the_first_collective_is_timed_from_the_last_rank_to_come():
    ranks = Ranks("connecting", "downloading")
    ranks.live(2 * limits.STALLED_START)
    ranks.phases = ["preparing", "connecting"]
    ranks.fail_after(limits.CONNECTING, "rank 1: the first all-reduce.*IOMMU or ACS")


def test_a_slow_first_collective_gets_advice_and_more_time(caplog):
    ranks = Ranks("connecting", "connecting")
    ranks.live(120)
    [warning] = caplog.messages
    assert "NCCL_P2P_DISABLE=1" in warning


def test_a_start_that_stands_still_ends():
    Ranks("serving", "warming up").fail_after(limits.STALLED_START, "rank 1: no progress.*while warming up")
    Ranks("tuning", "tuning").fail_after(limits.STALLED_TUNING, "rank 0: no progress.*while tuning")


def test_a_heartbeat_that_was_overtaken_is_dropped():
    watch = Ranks().watch
    assert not watch.hear(0, Heartbeat("loading", 1, 2, 0))
    assert watch.heartbeats[0].phase == "serving"


def test_a_stuck_step_names_the_rank_that_is_behind_and_new_ranks_get_longer():
    ranks = Ranks()
    ranks.run(0, 1)
    ranks.steps = [8, 7]
    for patience in 1, 2:
        ranks.send(1)
        ranks.fail_after(patience * (limits.ANY_STEP + TICK), "rank 1: step 9 made no progress")
        ranks.watch.reset()


def test_a_long_prefill_that_advances_is_healthy():
    ranks = Ranks()
    ranks.run(1, 1, start=100_000)  # a dear token says little about many cheap ones
    for start in range(0, 100_000, 512):
        ranks.run(200 if start == 0 else 30 + start // 10_000, 512, start, targets=0)


def test_scoring_a_prompt_and_compiling_a_grammar_get_more_time():
    ranks = Ranks()
    ranks.run(0.25, 512)
    ranks.run(100, 512, targets=512)
    ranks.run(0, 1)
    ranks.run(100, 1, admits=[Admit(1, 0, Sampling(constraint=Constraint(grammar="")), [0], [])])


def test_a_grammar_that_one_rank_never_compiles():
    ranks = Ranks()
    ranks.watch.sent_grammar()
    ranks.watch.compiled(0)
    ranks.fail_after(limits.GRAMMAR, "rank 1: a grammar")


def test_a_step_that_only_encodes_does_not_set_the_pace():
    ranks = Ranks()
    ranks.run(30, 1)
    ranks.watch.sent(Step(9, [], [], [], [], image_chunks=[ImageChunk(1, Image(0, 9, 9), None, 0, 1)]))
    ranks.watch.done()
    ranks.send(1)
    ranks.fail_after(limits.ANY_STEP + limits.MARGIN * 30 + TICK, "no progress")


def test_a_large_step_is_judged_by_the_last_large_one():
    ranks = Ranks()
    ranks.run(0.5, 4096)
    ranks.run(0, 1)
    ranks.send(4096)
    ranks.fail_after(limits.ANY_STEP + limits.MARGIN * 0.5 + TICK, "no progress")


def test_a_rank_is_watched_with_no_file_to_spare(monkeypatch):
    def fail(_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(launcher, "DAEMON", [sys.executable, "-c", "import sys; sys.stdin.read()"])
    daemon = launcher.Daemon(Launch(Settings(model=""), 0, ""))
    before = daemon.vitals()
    monkeypatch.setattr(psutil.Process, "status", fail)
    assert daemon.vitals() == before
    daemon.kill()
    asyncio.run(daemon.wait())
    assert "SIGKILL" in daemon.vitals().ended
