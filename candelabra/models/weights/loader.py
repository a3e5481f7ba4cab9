"""What a layer needs to load its shard."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from candelabra.models.config import ModelConfig
from candelabra.models.weights.isq import quantize
from candelabra.models.weights.sharding import split
from candelabra.models.weights.source import WeightSource
from candelabra.models.weights.stored import Index, Stored
from candelabra.ops.interface import Ops
from candelabra.ops.operands import Matrix
from candelabra.ops.weight import Weight
from candelabra.settings import Isq


@dataclass
class Loader:
    """Gives a layer this rank's share of the model: it reads from `source`, and packs for `ops`."""

    config: ModelConfig
    source: WeightSource
    ops: Ops
    rank: int = 0
    ranks: int = 1
    isq: Isq | None = None  # in-situ quantization, of the matrices that were saved plain
    weight_bytes: int = 0  # of the matrices packed so far

    def share(self, total: int, what: str, unit: int = 1) -> range:
        """This rank's part of `total` things. `what` names them, in the error if there are too few."""
        return split(total, self.rank, self.ranks, what, unit)

    def pack(self, *parts: Weight, exact: bool = False) -> Matrix:
        """One matrix in the backend's own layout, from the rows of all parts. `exact` exempts it from isq."""
        kind = None if exact or self.isq == "head-int8" else self.isq
        weights = [quantize(part, kind, self.ops.device) if kind else part for part in parts]
        self.weight_bytes += sum(weight.nbytes for weight in weights)
        matrix = self.ops.pack(weights)
        self.source.release()
        return matrix

    def pack_head(self, weight: Weight) -> Matrix:
        """The LM head, which `isq` may name alone."""
        return self.pack(quantize(weight, "int8", self.ops.device) if self.isq == "head-int8" else weight)

    def inputs(self, stored: Stored, columns: Index) -> Weight:
        """A shard whose outputs the ranks will add up, so only one of them keeps the bias."""
        weight = stored.columns(columns)
        return weight.replace(bias=None) if self.rank else weight

    def cache_scale(self, attention: str, part: str) -> float:
        """What an fp8 cache divides keys ("k") or values ("v") by. Each tool has its own name for it."""
        if self.ops.kv_dtype == torch.float8_e4m3fn:
            for name in f"{part}_proj.{part}_scale", f"{part}_scale", "kv_scale":
                if self.source.has(f"{attention}.{name}"):
                    scale = float(self.source.tensor(f"{attention}.{name}"))
                    is_calibrated = 0 < scale < math.inf
                    return scale if is_calibrated else 1.0
        return 1.0

    def norm(self, module: str, width: int, scale: float = 1.0) -> Tensor:
        weight = self.source.tensor(f"{module}.weight", width)
        return self.ops.upload((weight + self.config.family.norm_offset) * scale)
