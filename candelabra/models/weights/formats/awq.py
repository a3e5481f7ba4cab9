"""AWQ's GEMM layout: int32 words of eight 4-bit fields, packed along the outputs in a shuffled order."""

from typing import Any

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError
from candelabra.models.weights.formats.gptq import settings_for
from candelabra.models.weights.formats.module import Module
from candelabra.models.weights.formats.scales import group_size, narrowed
from candelabra.models.weights.stored import Stored
from candelabra.models.weights.workers import for_each
from candelabra.ops.weight import Weight, unpack_fields

FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word holds each of its outputs
CHUNK = 1 << 17  # words at a time, so that the temporaries stay in the processor's cache


def check(config: dict[str, Any]) -> None:
    layout = str(config.get("version") or config.get("checkpoint_format") or "gemm").lower()
    if layout != "gemm":
        raise CandelabraError(f"the AWQ layout `{layout}` is not supported, only gemm")


def read(module: Module, config: dict[str, Any]) -> Stored:
    rows, columns = module.rows, module.columns
    words = module.codes("qweight", columns, rows // 8, dtypes=[torch.int32])
    scales, gain = narrowed(module.tensor("scales", None, rows).mT)
    count = scales.shape[-1]
    zeros = unpack_fields(module.tensor("qzeros", count, rows // 8, dtypes=[torch.int32]), 4)
    symmetric = not zeros.is_meta and bool((zeros == 8).all())
    points = None if symmetric else zeros.unflatten(-1, (-1, 8))[..., FIELDS].flatten(-2).mT

    def fetch(view: Tensor) -> Tensor:
        """Repack only the words under this view of `codes`."""
        word, row = divmod(int(view.storage_offset()), rows)
        height, width = view.shape[-2:]
        own = words[..., 8 * word : 8 * (word + width), row // 8 : ceil_div(row + height, 8)]
        return _repack(module.fetch(own)).mT[..., row % 8 : row % 8 + height, :]

    codes = torch.empty(*module.stack, columns // 8, rows, dtype=torch.int32, device="meta").mT
    group = group_size(
        module.name, columns, count, (settings_for(config, module.name) or config).get("group_size") or 0
    )
    return Stored(Weight("int4", codes, scales, points, gain=gain), group, fetch=fetch)


def _repack(words: Tensor) -> Tensor:  # [..., K, N / 8] -> [..., K / 8, N], packed along the inputs
    *stack, columns, width = words.shape
    blocks = words.reshape(-1, 8, width)
    out = words.new_empty(len(blocks), width, 8)

    def transpose(chunk: slice) -> None:
        """Each 8 x 8 square of fields, by swapping its quarters, then theirs, then theirs."""
        x = blocks[chunk].clone()
        for step, mask in (4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F):
            upper, lower = x.unflatten(1, (-1, 2, step)).unbind(2)
            swapped = (upper >> 4 * step).bitwise_xor_(lower).bitwise_and_(mask)
            lower ^= swapped
            upper ^= swapped << 4 * step
        out[chunk] = x[:, FIELDS].mT

    if not words.is_meta:
        step = max(1, CHUNK // (8 * width))
        for_each(transpose, [slice(start, start + step) for start in range(0, len(blocks), step)])
    return out.view(*stack, columns // 8, 8 * width)
