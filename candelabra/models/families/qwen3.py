"""Qwen3, dense and MoE: Llama with a norm on each head's query and key."""

from dataclasses import replace

from candelabra.models.families import common
from candelabra.models.families.family import Family
from candelabra.models.specs.entries import Entries
from candelabra.models.specs.layer import AttentionSpec, LayerSpec


def attention(entries: Entries, index: int) -> AttentionSpec:
    return replace(common.attention(entries, index), qk_norm=True)


def dense_layer(entries: Entries, index: int) -> LayerSpec:
    return LayerSpec(attention(entries, index), common.mlp(entries))


def moe_layer(entries: Entries, index: int) -> LayerSpec:
    return LayerSpec(attention(entries, index), common.moe_or_mlp(entries, index))


# Its configs add room for a prompt of 8,192 tokens to the 32,768 that it was trained on.
QWEN3 = Family(dense_layer, trained_contexts={40960: 32768})
QWEN3_MOE = replace(QWEN3, layer=moe_layer)
