"""Llama: the plain decoder. Mistral is the same, with a sliding window in its config."""

from candelabra.models.families import common
from candelabra.models.families.family import Family
from candelabra.models.specs.entries import Entries
from candelabra.models.specs.layer import LayerSpec


def layer(entries: Entries, index: int) -> LayerSpec:
    return LayerSpec(common.attention(entries, index), common.mlp(entries))


LLAMA = Family(layer)
