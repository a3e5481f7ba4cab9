"""Qwen2 and 2.5: Llama with biases on q, k and v, which the config does not mention."""

from dataclasses import replace

from candelabra.models.families import common
from candelabra.models.families.family import Family
from candelabra.models.specs.entries import Entries
from candelabra.models.specs.layer import LayerSpec


def layer(entries: Entries, index: int) -> LayerSpec:
    return LayerSpec(replace(common.attention(entries, index), qkv_bias=True), common.mlp(entries))


QWEN2 = Family(layer)
