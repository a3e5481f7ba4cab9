"""The two ways in which a layer mixes tokens. Each holds one rank's heads and returns a partial sum."""

from dataclasses import replace

import torch
from torch import Tensor

from candelabra.limits import MAX_DRAFTS, PAGE
from candelabra.models.cache import STATE, CacheEntry, CacheGroup
from candelabra.models.config import DeltaConfig
from candelabra.models.layers.rope import Rope
from candelabra.models.weights.loader import Loader
from candelabra.models.weights.sharding import attention_heads, span
from candelabra.ops.operands import Attention, Batch, DeltaNet


class AttentionMixer:
    def __init__(self, load: Loader, name: str, rope: Rope, window: int) -> None:
        config, self.ops = load.config, load.ops
        dim, gated, normed = config.head_dim, config.family.gated_attention, config.family.qk_norm
        heads, kv_heads = attention_heads(config.heads, config.kv_heads, load.rank, load.ranks)
        q, k, v = (
            load.source.matrix(f"{name}.{part}_proj", count * dim, config.hidden, bias=config.qkv_bias)
            for part, count in [
                ("q", config.heads * (1 + gated)),
                ("k", config.kv_heads),
                ("v", config.kv_heads),
            ]
        )
        keys, values = k.rows(span(kv_heads, dim)), v.rows(span(kv_heads, dim))
        if gated:  # on disk, each head's gate follows its query
            q, rows = q.rows(span(heads, 2 * dim)), torch.arange(2 * len(heads) * dim).view(-1, 2, dim)
            parts = [q.rows(rows[:, 0].flatten()), keys, values, q.rows(rows[:, 1].flatten())]
        else:
            parts = [q.rows(span(heads, dim)), keys, values]
        self.width = sum(part.weight.rows for part in parts)
        self.qkv = load.pack(*(part.columns() for part in parts))
        output = load.source.matrix(
            f"{name}.o_proj", config.hidden, config.heads * dim, bias=config.output_bias
        )
        self.output = load.pack(load.inputs(output, span(heads, dim)))
        self.heads = Attention(
            heads=len(heads),
            kv_heads=len(kv_heads),
            dim=dim,
            scale=config.attention_scale,
            frequencies=self.ops.upload(rope.frequencies),
            magnitude=rope.magnitude,
            q_norm=load.norm(f"{name}.q_norm", dim) if normed else None,
            k_norm=load.norm(f"{name}.k_norm", dim) if normed else None,
            eps=config.eps,
            gated=gated,
            window=window,
            k_scale=load.cache_scale(name, "k"),
            v_scale=load.cache_scale(name, "v"),
        )
        self.cache = [
            CacheEntry((2, len(kv_heads), PAGE * dim), self.ops.kv_dtype, CacheGroup.for_attention(window))
        ]

    def __call__(self, out: Tensor, x: Tensor, cache: list[Tensor], batch: Batch) -> None:  # both [T, H]
        qkv = self.ops.buffer("projected", len(x), self.width)
        mixed = self.ops.buffer("mixed", len(x), self.heads.heads * self.heads.dim)
        self.ops.linear(qkv, x, self.qkv)
        if self.heads.window and len(cache) > 1:  # its cache group has a page table of its own
            batch = replace(batch, page_table=cache[1])
        self.ops.attention(mixed, qkv, self.heads, cache[0], batch)
        self.ops.linear(out, mixed, self.output)


class DeltaMixer:
    def __init__(self, load: Loader, name: str, config: DeltaConfig) -> None:
        source, hidden, dim, self.ops = load.source, load.config.hidden, config.dim, load.ops
        keys = load.share(config.key_heads, "DeltaNet key heads")
        ratio = config.value_heads // config.key_heads
        values = range(keys.start * ratio, keys.stop * ratio)
        key_width, value_width = config.key_heads * dim, config.value_heads * dim
        # q, k and v are sections of one matrix, and of the convolution. Each is cut by itself.
        sections = [span(keys, dim), span(keys, dim, key_width), span(values, dim, 2 * key_width)]
        qkv = source.matrix(f"{name}.in_proj_qkv", 2 * key_width + value_width, hidden)
        parts = [qkv.rows(section) for section in sections] + [
            source.matrix(f"{name}.in_proj_{part}", config.value_heads * size, hidden).rows(
                span(values, size)
            )
            for part, size in [("z", dim), ("b", 1), ("a", 1)]
        ]
        self.width = sum(part.weight.rows for part in parts)
        self.inputs = load.pack(*(part.columns() for part in parts))
        output = source.matrix(f"{name}.out_proj", hidden, value_width)
        self.output = load.pack(load.inputs(output, span(values, dim)))
        conv = source.tensor(f"{name}.conv1d.weight", 2 * key_width + value_width, 1, 4)
        conv = torch.cat([conv[section, 0] for section in sections])
        self.heads = DeltaNet(
            key_heads=len(keys),
            value_heads=len(values),
            dim=dim,
            conv=self.ops.upload(conv.T),
            decay=self.ops.upload(-source.tensor(f"{name}.A_log", config.value_heads)[span(values)].exp()),
            dt_bias=self.ops.upload(source.tensor(f"{name}.dt_bias", config.value_heads)[span(values)]),
            norm=self.ops.upload(source.tensor(f"{name}.norm.weight", dim)),  # this norm has no offset
            eps=load.config.eps,
        )
        self.cache = [
            CacheEntry((3 * len(conv),), self.ops.dtype, STATE),
            CacheEntry((len(values), dim * dim), torch.float32, STATE),
            CacheEntry((MAX_DRAFTS, len(conv) + 2 * len(values)), self.ops.dtype, STATE),
        ]

    def __call__(self, out: Tensor, x: Tensor, cache: list[Tensor], batch: Batch) -> None:  # both [T, H]
        projected = self.ops.buffer("projected", len(x), self.width)
        mixed = self.ops.buffer("mixed", len(x), self.heads.value_heads * self.heads.dim)
        self.ops.linear(projected, x, self.inputs)
        self.ops.delta_net(mixed, projected, self.heads, cache[0], cache[1], batch, cache[2])
        self.ops.linear(out, mixed, self.output)
