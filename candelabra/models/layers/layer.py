"""One layer's weights: a mixer and a feed-forward block, each behind a norm."""

from torch import Tensor

from candelabra.models.config import LayerConfig
from candelabra.models.layers.feed_forward import load_mlp, load_moe
from candelabra.models.layers.mixers import AttentionMixer, DeltaMixer
from candelabra.models.layers.rope import Rope
from candelabra.models.weights.loader import Loader
from candelabra.ops.interface import AddNorm
from candelabra.ops.operands import Mlp, Moe


class Layer:
    mixer: AttentionMixer | DeltaMixer
    _block: Mlp | Moe

    def __init__(self, load: Loader, name: str, layer: LayerConfig, rope: Rope) -> None:
        config = load.config
        self._ops, self._eps = load.ops, config.eps
        self.mixer_norm = load.norm(f"{name}.input_layernorm", config.hidden)
        if layer.delta:
            self.mixer = DeltaMixer(load, f"{name}.linear_attn", layer.delta)
        else:
            self.mixer = AttentionMixer(load, f"{name}.self_attn", rope, layer.window)
        self._block_norm = load.norm(f"{name}.post_attention_layernorm", config.hidden)
        if layer.moe and config.family.moe:
            self._block = load_moe(load, name, layer.moe, config.family.moe)
        else:
            self._block = load_mlp(load, f"{name}.mlp", config.mlp_width)
        load.source.release()

    def feed_forward(self, y: Tensor, x: Tensor, residual: Tensor, scale: float) -> None:
        """The mixer's whole output y joins the residual, and y becomes a partial sum again. x is scratch."""
        norm = AddNorm(residual, y, scale, self._block_norm, self._eps)
        if isinstance(self._block, Moe):
            self._ops.add_norm_moe(y, x, norm, self._block)
        else:
            self._ops.add_norm(x, *norm)
            self._ops.mlp(y, x, self._block)
