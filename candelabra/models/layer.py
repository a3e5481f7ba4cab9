"""One layer's weights: a mixer and a feed-forward block, each behind a norm."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from candelabra.models.config import LayerConfig
from candelabra.models.feed_forward import load_mlp, load_moe
from candelabra.models.loader import Loader
from candelabra.models.mixers import AttentionMixer, DeltaMixer
from candelabra.models.rope import Rope


class Layer:
    mixer: AttentionMixer | DeltaMixer
    feed_forward: Callable[[Tensor, Tensor], None]

    def __init__(self, load: Loader, name: str, layer: LayerConfig, rope: Rope) -> None:
        config = load.config
        self.mixer_norm = load.norm(f"{name}.input_layernorm", config.hidden)
        if layer.delta:
            self.mixer = DeltaMixer(load, f"{name}.linear_attn", layer.delta)
        else:
            self.mixer = AttentionMixer(load, f"{name}.self_attn", rope, layer.window)
        self.feed_forward_norm = load.norm(f"{name}.post_attention_layernorm", config.hidden)
        if layer.moe and config.family.moe:
            self.feed_forward = partial(load.ops.moe, moe=load_moe(load, name, layer.moe, config.family.moe))
        else:
            self.feed_forward = partial(load.ops.mlp, mlp=load_mlp(load, f"{name}.mlp", config.mlp_width))
        load.source.release()
