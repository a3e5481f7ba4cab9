"""Granite 3, dense and MoE: Llama with constant factors in four places."""

from dataclasses import replace

from candelabra.models.families import common
from candelabra.models.families.family import Family, Multipliers
from candelabra.models.specs.entries import Entries
from candelabra.models.specs.layer import AttentionSpec, LayerSpec


def multipliers(entries: Entries) -> Multipliers:
    return Multipliers(
        embedding=entries.get("embedding_multiplier", float, 1.0),
        residual=entries.get("residual_multiplier", float, 1.0),
        logits=1 / entries.positive("logits_scaling", 1.0),
    )


def attention(entries: Entries, index: int) -> AttentionSpec:
    usual = common.attention(entries, index)
    return replace(usual, scale=entries.get("attention_multiplier", float, usual.scale))


def dense_layer(entries: Entries, index: int) -> LayerSpec:
    return LayerSpec(attention(entries, index), common.mlp(entries))


def moe_layer(entries: Entries, index: int) -> LayerSpec:
    moe = replace(
        common.moe(entries),
        name="block_sparse_moe",
        router="router.layer",
        stacked_gate_up="input_linear",
        stacked_down="output_linear",
    )
    return LayerSpec(attention(entries, index), moe)


GRANITE = Family(dense_layer, multipliers=multipliers)
GRANITE_MOE = replace(GRANITE, layer=moe_layer)
