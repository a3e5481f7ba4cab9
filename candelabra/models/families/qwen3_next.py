"""Qwen3-Next: Qwen3.5-MoE without vision, whose DeltaNet projections are stored fused."""

from dataclasses import dataclass

import torch

from candelabra.arithmetic import span
from candelabra.models.families import common, qwen3_5
from candelabra.models.families.family import Family
from candelabra.models.specs.entries import Entries
from candelabra.models.specs.layer import DeltaNetSpec, LayerSpec, RowsOf


@dataclass(frozen=True)
class FusedDeltaNetSpec(DeltaNetSpec):
    """Two input matrices, each laid out key head after key head.

    In `in_proj_qkvz` a key head has its q, its k, the v of its value heads, and their z. In `in_proj_ba`
    it has the b of its value heads, and their a. The convolution is not interleaved.
    """

    def input_matrices(self) -> dict[str, int]:
        return {
            "in_proj_qkvz": self.channels + self.value_heads * self.dim,
            "in_proj_ba": 2 * self.value_heads,
        }

    def input_rows(self, keys: range) -> list[RowsOf]:
        dim, values = self.dim, self.values_per_key
        return [
            _deinterleave("in_proj_qkvz", keys, [dim, dim, values * dim, values * dim]),
            _deinterleave("in_proj_ba", keys, [values, values]),
        ]


def _deinterleave(matrix: str, heads: range, part_rows: list[int]) -> RowsOf:
    """These heads' rows, part after part. Each head has `part_rows[i]` rows of part i."""
    head_rows = sum(part_rows)
    parts = torch.arange(len(heads) * head_rows).view(-1, head_rows).split(part_rows, dim=1)
    return RowsOf(matrix, span(heads, head_rows), torch.cat([part.flatten() for part in parts]).tolist())


def layer(entries: Entries, index: int) -> LayerSpec:
    return LayerSpec(qwen3_5.mixer(entries, index, FusedDeltaNetSpec), common.moe_or_mlp(entries, index))


QWEN3_NEXT = Family(layer, mtp_layer=qwen3_5.moe_mtp_layer, norm_offset=1.0, unused=("mtp.",))
