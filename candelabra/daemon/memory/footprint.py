"""What a rank's shard will take, found by building it on `meta` with the code that builds the real one."""

import re
from collections import defaultdict
from copy import copy
from dataclasses import dataclass, replace
from functools import cache

import torch

from candelabra.comm.collectives import Alone
from candelabra.comm.messages import Capacity
from candelabra.daemon.memory.cache_split import CacheCosts
from candelabra.daemon.memory.meta_ops import Ledger
from candelabra.daemon.platforms.base import Platform
from candelabra.daemon.step.runner import Runner
from candelabra.models.config import ModelConfig
from candelabra.models.decoder import Decoder
from candelabra.models.layers.layer import Layer
from candelabra.models.layers.rope import make_rope
from candelabra.models.weights.generated import Generated
from candelabra.models.weights.loader import Loader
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
    costs: CacheCosts
    runner: Runner  # on the platform's stand-in


class Outline:
    """A model cut down to one layer of each kind, which is quick to build and to dry-run."""

    def __init__(
        self, config: ModelConfig, source: Generated, drafts: int = 0, has_vision: bool = False
    ) -> None:
        """`drafts` and `has_vision` are as for a `Decoder`."""
        self._prefix = "model.language_model" if source.has("model.language_model.embed_tokens") else "model"
        kinds: defaultdict[object, list[int]] = defaultdict(list)
        for index, layer in enumerate(config.layers):
            absent = "self_attn" if layer.delta else "linear_attn", "mlp.gate" if layer.moe else "mlp.experts"
            names = (f"{self._prefix}.layers.{index}.{m}" for m in MODULES if not m.startswith(absent))
            kinds[layer, *map(source.scheme, names)].append(index)
        self._kinds = sorted(kinds.values(), key=max)  # the last layer stays last
        self.config = replace(config, layers=[config.layers[kind[0]] for kind in self._kinds])
        self._drafts, self._has_vision, self._source = drafts, has_vision, copy(source)
        self._source.scheme = cache(lambda module: source.scheme(self._real_name(module)))

    def measure(self, platform: Platform, settings: Settings, rank: int, limits: Capacity) -> Footprint:
        ranks = len(settings.devices)
        with Ledger() as ledger:
            ops = platform.stand_in()
            if settings.fp8_cache:
                ops.kv_dtype = torch.float8_e4m3fn
            own = ledger.nbytes
            load = Loader(self.config, self._source, ops, rank, ranks, settings.isq)
            model = Decoder(load, Alone(rank, ranks), self._drafts, self._has_vision)
            built = ledger.nbytes
            weights, entries = built - own, list(model.cache_entries)
            for index, kind in enumerate(self._kinds):
                name = f"{self._prefix}.layers.{index}"
                twin = Layer(load, name, self.config.layers[index], make_rope(self.config))
                weights += (len(kind) - 1) * (ledger.nbytes - built)
                entries += (len(kind) - 1) * [twin.mixer.cache]
                del twin
            runner = Runner(model, limits, lookups=settings.lookup_drafts)
            platform.dry_run(runner)
            working = own + ledger.nbytes - built - runner.cache.nbytes
        working += model.tower.scratch_bytes if model.tower else 0
        return Footprint(weights, working, CacheCosts.of(entries), runner)

    def _real_name(self, module: str) -> str:
        return re.sub(r"(?<=model\.layers\.)\d+", lambda index: str(self._kinds[int(index[0])][0]), module)
