"""What a rank's shard will take, found by building it on `meta` with the code that builds the real one."""

from collections import Counter
from dataclasses import dataclass, replace

import torch

from candelabra.comm.collectives import Alone
from candelabra.comm.messages import Capacity
from candelabra.daemon.plan import Costs
from candelabra.daemon.platform import Platform
from candelabra.daemon.runner import Runner
from candelabra.daemon.shapes import Ledger
from candelabra.models.config import ModelConfig
from candelabra.models.decoder import Decoder, Layer
from candelabra.models.generated import Generated
from candelabra.models.loader import Loader
from candelabra.models.rope import make_rope
from candelabra.settings import Settings

# The matrices by whose formats two layers may differ.
MODULES = [
    *(f"self_attn.{part}_proj" for part in "qkvo"),
    *(f"linear_attn.{part}" for part in ("in_proj_qkv", "in_proj_z", "out_proj")),
    *(f"mlp.{mlp}{part}_proj" for mlp in ("", "shared_expert.", "experts.0.") for part in ("gate", "down")),
]


@dataclass(frozen=True)
class Footprint:
    weights: int
    working: int  # the tables, and the buffers of the largest step
    costs: Costs
    runner: Runner  # on the platform's stand-in, with one layer of each kind


def measure(
    platform: Platform,
    config: ModelConfig,
    source: Generated,
    settings: Settings,
    rank: int,
    limits: Capacity,
) -> Footprint:
    ranks = len(settings.devices)
    with Ledger() as ledger:
        ops = platform.stand_in()
        if settings.fp8_cache:
            ops.kv_dtype = torch.float8_e4m3fn
        own = ledger.nbytes
        load = Loader(replace(config, layers=[]), source, ops, rank, ranks, settings.isq)
        model = Decoder(load, Alone(rank, ranks))
        weights, entries = ledger.nbytes - own, list(model.cache_entries)
        for (name, index), count in _kinds_of_layer(config, source).items():
            before = ledger.nbytes
            model.layers.append(layer := Layer(load, name, config.layers[index], make_rope(config)))
            weights += count * (ledger.nbytes - before)
            entries += count * [layer.mixer.cache]
        model.cache_entries = [layer.mixer.cache for layer in model.layers] + model.cache_entries
        before = ledger.nbytes
        runner = Runner(model, limits)
        platform.warm_up(runner)
        return Footprint(
            weights, own + ledger.nbytes - before - runner.cache.nbytes, Costs.of(entries), runner
        )


def _kinds_of_layer(config: ModelConfig, source: Generated) -> Counter[tuple[str, int]]:
    """The name and the index of the first layer of each kind, and how many there are of it."""
    prefix = "model.language_model" if source.has("model.language_model.embed_tokens") else "model"
    firsts: dict[object, tuple[str, int]] = {}
    counts: Counter[tuple[str, int]] = Counter()
    for index, layer in enumerate(config.layers):
        name = f"{prefix}.layers.{index}"
        absent = "self_attn" if layer.delta else "linear_attn", "mlp.gate" if layer.moe else "mlp.experts"
        schemes = (source.scheme(f"{name}.{module}") for module in MODULES if not module.startswith(absent))
        counts[firsts.setdefault((layer, *schemes), (name, index))] += 1
    return counts
