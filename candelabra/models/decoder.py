"""The decoder that every family is: one rank's shard of it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from candelabra.comm.collectives import Collectives
from candelabra.errors import CandelabraError
from candelabra.models.cache import Cache
from candelabra.models.config import LayerConfig
from candelabra.models.feed_forward import load_mlp, load_moe
from candelabra.models.loader import Loader
from candelabra.models.mixers import AttentionMixer, DeltaMixer
from candelabra.models.rope import Rope, make_rope
from candelabra.models.sharding import span, vocabulary
from candelabra.ops.operands import Batch, Matrix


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


class Decoder:
    def __init__(self, load: Loader, group: Collectives) -> None:
        config = self.config = load.config
        self.ops, self.group = load.ops, group
        name = "model.language_model" if load.source.has("model.language_model.embed_tokens") else "model"
        rope = make_rope(config)
        self.context = rope.context
        self.tokens, self.logit_width = vocabulary(config.vocab, load.rank, load.ranks)
        # The largest matrices go first, while there is room for the copies that packing them makes.
        self.embedding, self.head = _load_vocabulary(load, name, self.tokens)
        self.norm = load.norm(f"{name}.norm", config.hidden, config.logit_scale)
        load.source.release()
        self.layers = [
            Layer(load, f"{name}.layers.{i}", layer, rope) for i, layer in enumerate(config.layers)
        ]
        self.cache_entries = [layer.mixer.cache for layer in self.layers]

    def forward(self, x: Tensor, batch: Batch, cache: Cache) -> None:
        """x [T, H] becomes what the LM head reads."""
        ops, config = self.ops, self.config
        residual = ops.buffer("residual", *x.shape, dtype=torch.float32)
        y = ops.buffer("update", *x.shape)

        def add_norm(update: Tensor | None, weight: Tensor) -> None:
            self.group.all_reduce(residual if update is None else update)
            ops.add_norm(x, residual, update, config.residual_scale, weight, config.eps)

        ops.embed(residual, self.embedding, self.tokens.start, config.embedding_scale, batch)
        for index, layer in enumerate(self.layers):
            add_norm(y if index else None, layer.mixer_norm)
            layer.mixer(y, x, cache.layers[index], batch)
            add_norm(y, layer.feed_forward_norm)
            layer.feed_forward(y, x)
        add_norm(y, self.norm)

    def logits(self, x: Tensor) -> Tensor:  # [R, H] -> [ranks, R, logit_width] fp32
        logits = self.ops.buffer("logits", self.group.size, len(x), self.logit_width, dtype=torch.float32)
        self.ops.linear(logits[self.group.rank], x, self.head)
        self.group.all_gather(logits)
        return logits


def _load_vocabulary(load: Loader, name: str, tokens: range) -> tuple[Matrix, Matrix]:
    """The embedding and the LM head."""
    shape = load.config.vocab, load.config.hidden
    table = load.source.matrix(f"{name}.embed_tokens", *shape).rows(span(tokens)).columns()
    if table.kind != "plain":
        raise CandelabraError("a quantized embedding is not supported")
    embedding = load.pack(table, exact=True)
    if load.config.tied and not load.source.has("lm_head.qweight"):
        return embedding, load.pack(table) if load.isq else embedding
    return embedding, load.pack(load.source.matrix("lm_head", *shape).rows(span(tokens)).columns())
