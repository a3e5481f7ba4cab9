"""Qwen3.5's multi-token prediction head: one more layer, which guesses the token after next.

Its entry for (the decoder's output at i, token i + 1) is cached at position i + 1. So a page depends on the
tokens up to its end and on no later one, and can be shared like any other. Position 0 has no entry.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from candelabra.comm.collectives import Collectives
from candelabra.limits import MAX_DRAFTS
from candelabra.models.cache import STATE, Cache, CacheEntry
from candelabra.models.layers.layer import Layer
from candelabra.models.layers.mixers import AttentionMixer
from candelabra.models.layers.rope import Rope
from candelabra.models.vision import Overlay
from candelabra.models.weights.loader import Loader
from candelabra.ops.operands import Batch, Matrix


class Links(NamedTuple):
    """For each of a step's tokens, or negative. A slot saves the outputs of its last token and its drafts."""

    in_step: Tensor  # the token before it, if that is in this step
    saved: Tensor  # or else where the output for that token was saved
    to_save: Tensor  # where its own output goes


def saved_at(slot: int, depth: int) -> int:
    return slot * (1 + MAX_DRAFTS) + depth


class Mtp:
    def __init__(
        self,
        load: Loader,
        group: Collectives,
        rope: Rope,
        embed: Callable[[Tensor, Batch, Overlay | None], None],
        head: Matrix,
        depth: int,
    ) -> None:
        """`head` is a cheap copy of the LM head. `depth` is the most drafts to make in a row."""
        config, hidden = load.config, load.config.hidden
        self._ops, self._group, self._embed, self._eps = load.ops, group, embed, config.eps
        self.head, self.depth = head, depth
        self._token_norm = load.norm("mtp.pre_fc_norm_embedding", hidden)
        self._hidden_norm = load.norm("mtp.pre_fc_norm_hidden", hidden)
        fc = load.source.matrix("mtp.fc", hidden, 2 * hidden)
        self._from_token = load.pack(fc.columns(slice(hidden)))
        self._from_hidden = load.pack(fc.columns(slice(hidden, None)))
        self._layer = Layer(load, "mtp.layers.0", replace(config.layers[-1], delta=None), rope)
        assert isinstance(self._layer.mixer, AttentionMixer)
        self._layer.mixer.heads = replace(self._layer.mixer.heads, first=1)
        self._norm = load.norm("mtp.norm", hidden)
        self.cache = [*self._layer.mixer.cache, CacheEntry((1 + MAX_DRAFTS, hidden), self._ops.dtype, STATE)]

    def follow(
        self, hidden: Tensor, batch: Batch, cache: Cache, links: Links, overlay: Overlay | None
    ) -> None:
        """Cache the keys and values for a step's tokens, whose outputs are hidden [T, H]."""
        ops, saved = self._ops, cache.layers[-1][-1].flatten(0, 1)
        before = ops.buffer("before", *hidden.shape, dtype=torch.float32)
        ops.gather(before, hidden, links.in_step)
        ops.gather(before, saved, links.saved)
        ops.scatter(saved, hidden, links.to_save)
        self._attend(ops.buffer("followed", *hidden.shape), before, batch, cache, overlay)

    def draft(self, x: Tensor, saved: Tensor | None, batch: Batch, cache: Cache) -> None:
        """x [S, H] becomes what the LM head reads. It follows the outputs at `saved` [S], or else x."""
        ops = self._ops
        before = ops.buffer("before", *x.shape, dtype=torch.float32)
        if saved is None:
            ops.gather(before, x, batch.starts[:-1])
        else:
            ops.gather(before, cache.layers[-1][-1].flatten(0, 1), saved)
        residual, y = self._attend(x, before, batch, cache)
        self._group.all_reduce(y)
        self._layer.feed_forward(y, x, residual, 1.0)
        self._group.all_reduce(y)
        ops.add_norm(x, residual, y, 1.0, self._norm, self._eps)

    def _attend(
        self, x: Tensor, before: Tensor, batch: Batch, cache: Cache, overlay: Overlay | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the residual and this rank's share of the attention's output. x [T, H] is scratch."""
        ops, eps = self._ops, self._eps
        residual, y = ops.buffer("residual", *x.shape, dtype=torch.float32), ops.buffer("update", *x.shape)
        self._embed(residual, batch, overlay)
        ops.add_norm(x, residual, None, 1.0, self._token_norm, eps)
        ops.linear(residual, x, self._from_token)
        ops.add_norm(x, before, None, 1.0, self._hidden_norm, eps)
        ops.linear(y, x, self._from_hidden)
        ops.add_norm(x, residual, y, 1.0, self._layer.mixer_norm, eps)
        self._layer.mixer(y, x, cache.layers[-1], batch)
        return residual, y
