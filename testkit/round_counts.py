"""Count what a round of MTP drafts reads of the KV cache, on the emulator.

A round is one step of the decoder over a token and its drafts, then one pass of the MTP layer for each new
draft. One attention layer of the decoder runs, and is multiplied. Only attention keeps its true sizes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from candelabra.comm.collectives import Alone
from candelabra.limits import MAX_DRAFTS, PAGE
from candelabra.models.cache import Cache
from candelabra.models.config import ModelConfig
from candelabra.models.decoder import Decoder
from candelabra.models.mtp import Links, saved_at
from candelabra.models.specs.layer import AttentionSpec, LayerSpec, MoeSpec
from candelabra.models.weights.generated import Generated
from candelabra.models.weights.loader import Loader
from candelabra.ops.cuda.backend import CudaOps
from candelabra.ops.operands import Batch
from candelabra.ops.reference.random_inputs import batch, ints
from testkit.emulator import Emulator

MAX_READS = 1.1  # of the decoder's cache in a round, and of the MTP layer's in a pass
ROW = SLOT = 1


class CacheReads(NamedTuple):
    """In bytes."""

    size: int  # of the keys and values of the context
    read: int  # by every load that touched the cache, repeats included

    @property
    def times(self) -> float:
        return self.read / self.size


class Round(NamedTuple):
    context: int
    drafts: int
    decoder: CacheReads
    mtp: CacheReads  # each pass needs the draft of the one before, so they cannot share a read

    @property
    def total(self) -> CacheReads:
        return CacheReads(self.decoder.size + self.mtp.size, self.decoder.read + self.mtp.read)

    def misses(self) -> list[str]:
        figures = {
            "the decoder's cache is read {:.3f} times a round": self.decoder.times,
            "the MTP layer's cache is read {:.3f} times a pass": self.mtp.times / self.drafts,
        }
        return [
            f"after {self.context} tokens, {what.format(times)}, above {MAX_READS}"
            for what, times in figures.items()
            if times > MAX_READS
        ]


def measure_round(config: ModelConfig, context: int, drafts: int, arch: int = 90, ranks: int = 1) -> Round:
    """On the first of `ranks`. The model must have an MTP layer."""
    assert config.mtp_layer
    layers = [layer for layer in config.layers if isinstance(layer.mixer, AttentionSpec)]
    short = replace(
        config, hidden=128, vocab=512, layers=[_narrow(layers[0])], mtp_layer=_narrow(config.mtp_layer)
    )
    gpu = Emulator(arch, 132, check_shared=False)
    ops = CudaOps(gpu)
    model = Decoder(Loader(short, Generated(short, "cpu"), ops, 0, ranks), Alone(0, ranks), drafts)
    mtp, tokens = model.mtp, 1 + drafts
    assert mtp

    pages = (context + 2 * tokens) // PAGE + 1
    cache = Cache(ops, model.cache_entries, pages, SLOT)
    for layer in cache.layers:
        for tensor in layer:
            tensor.zero_()
    [[decoder_pages], [mtp_pages, _]] = cache.layers
    hidden = ops.empty([tokens, short.hidden], ops.dtype)

    def singles(first: int, count: int) -> Batch:
        spans = [(ROW, first + index, 1) for index in range(count)]
        table = torch.stack((torch.zeros(pages), 1 + torch.arange(pages)))
        return batch(ops, spans, table, [0, SLOT], last_tokens=[[0, 0]] * (1 + MAX_DRAFTS))

    def verify() -> None:
        step = replace(singles(context, tokens), depths=ints(ops, range(tokens)))
        saved = [saved_at(SLOT, 0), *[-1] * drafts]
        to_save = [saved_at(SLOT, depth) for depth in range(tokens)]
        links = Links(ints(ops, range(-1, drafts)), ints(ops, saved), ints(ops, to_save))
        model.forward(hidden, step, cache, links)

    def draft() -> None:
        """After all drafts were accepted."""
        for index in range(drafts):
            follows = None if index else ints(ops, [saved_at(SLOT, drafts)])
            mtp.draft(hidden[:1], follows, singles(context + tokens + index, 1), cache)

    def bytes_read(pool: Tensor, *programs: Callable[[], None]) -> int:
        gpu.watched = pool
        with gpu.count() as launches:
            for program in programs:
                program()
        return sum(counts.watched_read for counts in launches)

    def size(pool: Tensor) -> int:
        return pool[0].nbytes * context // PAGE

    decoder = CacheReads(len(layers) * size(decoder_pages), len(layers) * bytes_read(decoder_pages, verify))
    # The MTP layer also follows the decoder's step, so that counts towards its reads.
    return Round(context, drafts, decoder, CacheReads(size(mtp_pages), bytes_read(mtp_pages, verify, draft)))


def _narrow(layer: LayerSpec) -> LayerSpec:
    block = replace(layer.feed_forward, width=128)
    if isinstance(block, MoeSpec):
        block = replace(block, experts=block.top_k)
    return replace(layer, feed_forward=block)
