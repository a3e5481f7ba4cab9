"""The decoder that every family is: one rank's shard of it."""

from dataclasses import replace

import torch
from torch import Tensor

from candelabra.comm.collectives import Collectives
from candelabra.errors import CandelabraError
from candelabra.models.cache import Cache
from candelabra.models.layers.layer import Layer
from candelabra.models.layers.rope import make_rope
from candelabra.models.mtp import Links, Mtp
from candelabra.models.vision import Overlay, Tower
from candelabra.models.weights.loader import Loader
from candelabra.models.weights.sharding import span, vocabulary
from candelabra.ops.operands import Batch, Matrix
from candelabra.ops.weight import Weight


class Decoder:
    def __init__(self, load: Loader, group: Collectives, drafts: int = 0, has_vision: bool = False) -> None:
        """With `drafts`, the MTP head is loaded too, and with `has_vision` the vision tower."""
        config = self.config = load.config
        self.ops, self.group = load.ops, group
        name = "model.language_model" if load.source.has("model.language_model.embed_tokens") else "model"
        rope = make_rope(config)
        self.context = rope.context
        self.tokens, self.logit_width = vocabulary(config.vocab, load.rank, load.ranks)
        load.source.read_ahead(f"{name}.layers.0", load.rank, load.ranks)
        # The largest matrices go first, while there is room for the copies that packing them makes.
        self.embedding, self.head, draft_head = _load_vocabulary(load, name, self.tokens, drafts > 0)
        self.norm = load.norm(f"{name}.norm", config.hidden, config.logit_scale)
        load.source.release()
        self.layers: list[Layer] = []
        for i, layer in enumerate(config.layers):
            load.source.read_ahead(f"{name}.layers.{i + 1}", load.rank, load.ranks)
            self.layers.append(Layer(load, f"{name}.layers.{i}", layer, rope))
        self.mtp = Mtp(load, group, rope, self._embed, draft_head, drafts) if drafts else None
        self.tower = Tower(load, group, config.vision) if has_vision and config.vision else None
        self.cache_entries = [layer.mixer.cache for layer in self.layers]
        if self.mtp:
            self.cache_entries.append(self.mtp.cache)

    def forward(
        self,
        x: Tensor,
        batch: Batch,
        cache: Cache,
        links: Links | None = None,
        overlay: Overlay | None = None,
    ) -> None:
        """x [T, H] becomes what the LM head reads."""
        ops, config = self.ops, self.config
        residual = ops.buffer("residual", *x.shape, dtype=torch.float32)
        y = ops.buffer("update", *x.shape)

        def add_norm(update: Tensor | None, weight: Tensor) -> None:
            if update is not None:
                self.group.all_reduce(update)
            ops.add_norm(x, residual, update, config.residual_scale, weight, config.eps)

        self._embed(residual, batch, overlay)
        for index, layer in enumerate(self.layers):
            add_norm(y if index else None, layer.mixer_norm)
            layer.mixer(y, x, cache.layers[index], batch)
            self.group.all_reduce(y)
            layer.feed_forward(y, x, residual, config.residual_scale)
        add_norm(y, self.norm)
        if self.mtp and links:
            self.mtp.follow(x, batch, cache, links, overlay)

    def logits(self, x: Tensor, head: Matrix = None) -> Tensor:  # [R, H] -> [ranks, R, logit_width] fp32
        logits = self.ops.buffer("logits", self.group.size, len(x), self.logit_width, dtype=torch.float32)
        self.ops.linear(logits[self.group.rank], x, self.head if head is None else head)
        self.group.all_gather(logits)
        return logits

    def _embed(self, out: Tensor, batch: Batch, overlay: Overlay | None) -> None:
        self.ops.embed(out, self.embedding, self.tokens.start, self.config.embedding_scale, batch)
        self.group.all_reduce(out)
        if overlay:
            self.ops.gather(out, *overlay)


def _load_vocabulary(load: Loader, name: str, tokens: range, drafts: bool) -> tuple[Matrix, Matrix, Matrix]:
    """The embedding, the LM head, and the head to draft from: reading that is most of a draft's cost."""

    def read(module: str) -> Weight:
        return load.source.matrix(module, load.config.vocab, load.config.hidden).rows(span(tokens)).columns()

    weight = read(f"{name}.embed_tokens")
    if weight.kind != "plain":
        raise CandelabraError("a quantized embedding is not supported")
    embedding = head = load.pack(weight, exact=True)
    if not load.config.tied or load.source.has("lm_head.qweight"):
        load.source.release()
        head = load.pack(weight := read("lm_head"))
    elif load.isq:
        head = load.pack(weight)
    if not drafts or weight.kind != "plain" or load.isq == "int4":
        return embedding, head, head
    cheap = replace(load, isq="int4", weight_bytes=0)
    draft_head = cheap.pack(weight)
    load.weight_bytes += cheap.weight_bytes
    return embedding, head, draft_head
