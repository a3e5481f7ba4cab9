"""SmolLM3: Llama, but some layers (every fourth, as released) have no rope."""

from dataclasses import replace

from candelabra.models.families import common
from candelabra.models.families.family import Family
from candelabra.models.specs.entries import Entries
from candelabra.models.specs.layer import LayerSpec


def layer(entries: Entries, index: int) -> LayerSpec:
    has_rope = entries.get("no_rope_layers", list[int])  # despite the name, 1 is a layer with rope
    entries.require(index < len(has_rope), f"`no_rope_layers` has no entry for layer {index}")
    attention = common.attention(entries, index)
    return LayerSpec(attention if has_rope[index] else replace(attention, rope=None), common.mlp(entries))


SMOLLM3 = Family(layer)
