"""From nothing to a runner: check, connect, load, plan the cache."""

from pathlib import Path

import torch

from candelabra.comm.collectives import Alone, Collectives
from candelabra.comm.messages import Launch, Ready
from candelabra.daemon import plan
from candelabra.daemon.cpu import CpuPlatform
from candelabra.daemon.platform import Platform
from candelabra.daemon.runner import Runner
from candelabra.daemon.status import Status
from candelabra.errors import CandelabraError
from candelabra.models.cache import entry_bytes
from candelabra.models.config import read_config
from candelabra.models.decoder import Decoder
from candelabra.models.loader import Loader
from candelabra.models.rope import make_rope
from candelabra.models.source import Files
from candelabra.ops.interface import Ops


def open_platform(launch: Launch) -> Platform:
    if launch.settings.cpu:
        return CpuPlatform(launch.settings, launch.rank)
    raise CandelabraError("there is no GPU")


def start(launch: Launch, status: Status) -> tuple[Runner, Ready]:
    settings, folder, ranks = launch.settings, Path(launch.settings.model), len(launch.settings.devices)
    status.phase = "checking"
    config = read_config(folder, settings.yarn_factor)
    platform = open_platform(launch)
    ops = platform.ops
    if settings.fp8_cache:
        ops.kv_dtype = torch.float8_e4m3fn
    defaults = platform.max_num_seqs, platform.max_num_batched_tokens
    wished = plan.wishes(settings, config.vocab, make_rope(config).context, *defaults)
    files = Files(folder, config)
    status.progress = lambda: (files.checkpoint.visited, files.checkpoint.total)

    status.phase = "connecting"
    group = platform.connect(Path(launch.directory)) if ranks > 1 else Alone()
    _meet(ops, group)
    status.phase = "preparing"
    platform.preflight(config)

    status.phase = "loading"
    load = Loader(config, files, ops, launch.rank, ranks, settings.isq)
    model = Decoder(load, group)
    files.checkpoint.finish()

    status.phase = "warming up"
    runner = Runner(model, wished)
    _meet(ops, group)  # ranks that share memory measure it once all have loaded
    platform.warm_up(runner)
    costs = plan.Costs(*(entry_bytes(model.cache_entries, paged) for paged in (True, False)))
    capacity = plan.fit(settings, wished, costs, settings.cache_memory or platform.cache_budget())
    runner.allocate_cache(capacity.pages, capacity.slots)
    platform.finish(runner)
    status.phase = "serving"
    sizes = load.weight_bytes, runner.cache.nbytes
    return runner, Ready(capacity, ops.description, *sizes, platform.notices, status.heartbeat())


def _meet(ops: Ops, group: Collectives) -> None:
    """Wait for all ranks, and see that the collectives can add."""
    total = ops.upload(torch.full([8], group.rank + 1.0))
    group.all_reduce(total)
    if total.tolist() != [group.size * (group.size + 1) / 2] * 8:
        raise CandelabraError(f"an all-reduce over {group.size} ranks gave a wrong sum: {total.tolist()}")
