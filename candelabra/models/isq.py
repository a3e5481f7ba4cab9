"""In-situ quantization: round a plain matrix to int8 or int4 while loading it."""

from math import gcd

import torch

from candelabra.ops.weight import BITS, GROUP_UNIT, Weight, pack_fields
from candelabra.settings import Isq

GROUPS = {"int8": 128, "int4": 32}
CHUNK = 1 << 18  # weights at a time, so that the temporaries stay in the processor's cache


def quantize(weight: Weight, kind: Isq) -> Weight:
    """Symmetric, to the nearest code. A matrix that is quantized already, or too ragged, is left alone."""
    bits, columns = BITS[kind], weight.columns
    group, middle = gcd(columns, GROUPS[kind]), 1 << bits - 1
    if weight.kind != "plain" or group % GROUP_UNIT:
        return weight
    lead, device = weight.codes.shape[:-1], weight.codes.device
    codes = torch.empty(*lead, columns * bits // 32, dtype=torch.int32, device=device)
    scales = torch.empty(*lead, columns // group, dtype=torch.float16, device=device)
    chunks = (t.flatten(0, -2).split(max(1, CHUNK // columns)) for t in (weight.codes, codes, scales))
    for source, words, steps in () if codes.is_meta else zip(*chunks, strict=True):
        x = source.float().unflatten(1, (-1, group))
        low, high = x.amin(-1), x.amax(-1)
        # The codes reach one step further below the middle than above: give that end to the larger extreme.
        steps.copy_(torch.where(high > -low, high, low) / -middle)
        fields = (x / steps[..., None]).nan_to_num_().round_().add_(middle).clamp_(0, 2 * middle - 1)
        words.copy_(pack_fields(fields.to(torch.uint8).flatten(1), bits))
    return Weight(kind, codes, scales, bias=weight.bias)
