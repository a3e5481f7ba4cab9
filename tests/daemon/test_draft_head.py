"""The head that drafts are drawn from, cut into tiers."""

import pytest
import torch

from candelabra.comm.collectives import Alone
from candelabra.comm.messages import Sampling
from candelabra.models import draft_head
from candelabra.models.config import read_config
from candelabra.models.decoder import Decoder
from candelabra.models.draft_head import ALLOWED_MISSES, LEFT_OUT
from candelabra.models.weights.loader import Loader
from candelabra.models.weights.saved import SavedWeights
from candelabra.ops.cpu.backend import CpuOps
from candelabra.ops.cpu.library import usable_isas
from candelabra.ops.cuda.backend import CudaOps
from candelabra.ops.reference.random_inputs import activations, randn
from candelabra.pretrained.sources import open_source
from candelabra.runtime.request import Request
from testkit.emulator import Emulator
from testkit.server.local_rank import Local

ENDS, SPECIAL_ROWS, DEPTH = (64, 128), 32, 3


def cpu():
    return CpuOps(1, usable_isas()[0])


def gpu():
    return CudaOps(Emulator(90, 4))


@pytest.fixture
def load(trained_qwen, monkeypatch):
    """Gives a rank's shard, whose head has small tiers unless `ends` is empty."""

    def load(ops, ends=ENDS, rank=0, ranks=1):
        monkeypatch.setattr(draft_head, "TIER_ENDS", ends)
        monkeypatch.setattr(draft_head, "SPECIAL_ROWS", SPECIAL_ROWS)
        config = read_config(trained_qwen.folder)
        files = SavedWeights(open_source(trained_qwen.folder), config)
        return Decoder(Loader(config, files, ops, rank, ranks), Alone(rank, ranks), DEPTH)

    return load


@pytest.mark.parametrize(("make_ops", "ranks"), [(cpu, 1), (cpu, 2), (gpu, 2)])
def test_ranks_share_each_tier_evenly_and_leave_its_logits_in_place(load, make_ops, ranks):
    uncut = load(make_ops(), ends=())
    vocab, x = uncut.config.vocab, randn(3, uncut.config.hidden)
    first_special, tokens = (vocab - SPECIAL_ROWS) // 16 * 16, torch.arange(vocab)
    wanted = uncut.mtp.head.logits(activations(uncut.ops, x), 0)[:, :vocab]
    models = [load(make_ops(), rank=rank, ranks=ranks) for rank in range(ranks)]
    for tier, end in reversed(list(enumerate([*ENDS, vocab]))):  # so that stale logits would show
        shards = torch.stack([m.mtp.head.logits(activations(m.ops, x), tier)[:, :vocab] for m in models])
        is_held, is_read = shards != LEFT_OUT, (tokens < end) | (tokens >= first_special)
        assert torch.equal(is_held.sum(0), is_read.long().expand(3, -1))
        torch.testing.assert_close(shards.amax(0)[:, is_read], wanted[:, is_read])
        assert (is_held[:, 0, : ENDS[1]].sum(1) == min(end, ENDS[1]) // ranks).all()


def test_a_tier_is_read_once_more_than_a_few_recent_tokens_are_in_it(load):
    model = load(cpu())
    tier_for, common = model.mtp.head.tier_for, [3] * 20 + [model.config.vocab - 1] * 20
    assert tier_for([]) == tier_for(common) == tier_for(common + [128] * ALLOWED_MISSES) == 0
    assert tier_for([*common, 64, *[128] * ALLOWED_MISSES]) == 1
    assert tier_for([*common, 128, *[128] * ALLOWED_MISSES]) == 2


def test_a_reply_that_leaves_the_prompts_tier_is_followed_there(load):
    """Its first drafts miss, as their token is not read. That changes no token."""
    sampling = Sampling(temperature=0, logit_bias={130: 100.0})
    request = Request(prompt=[5, 6, 7, 8], sampling=sampling, max_tokens=30)
    [cut], [uncut] = (Local(load(cpu(), ends), drafts=DEPTH).serve(request) for ends in (ENDS, ()))
    assert [output.token for output in cut] == [output.token for output in uncut] == [130] * 30
    assert uncut[-1].accepted == uncut[-1].drafted
    assert 15 < cut[-1].accepted < cut[-1].drafted


def test_a_round_is_one_program_and_all_are_recorded_at_the_start(load):
    model, recordings, replays = load(cpu()), [], []
    local, record = Local(model, drafts=DEPTH, max_num_seqs=5), model.ops.record

    def counted(step):
        program = record(step)
        recordings.append(step)
        return lambda: replays.append(step) or program()

    model.ops.record = counted
    local.runner._drafter.dry_run(recorded=True)
    drafting, replays[:] = list(recordings), []
    assert len(drafting) == 4 * 3 * DEPTH + DEPTH  # by depth and tier for up to 4 rows, and by pass for 5
    local.scheduler.add(Request(prompt=[5, 6, 7], sampling=Sampling(temperature=0), max_tokens=30))
    local.run_one_step()
    [replayed] = [step for step in replays if step in drafting]
    assert replayed.args[0].drafts == range(DEPTH)
