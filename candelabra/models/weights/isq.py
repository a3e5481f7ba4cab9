"""In-situ quantization: round a plain matrix to int8 or int4 while loading it."""

from math import gcd

import torch
from torch import Tensor

from candelabra.models.weights.workers import for_each
from candelabra.ops.weight import BITS, GROUP_UNIT, Weight, pack_fields
from candelabra.settings import IsqKind

GROUPS = {"int8": 128, "int4": 32}
# A reach is how many steps from zero a group's largest weight is put. Each is tried. On real weights these
# few gain most of what a search over twenty would.
REACHES = {"int8": (127.0, 128.0), "int4": (7.3, 8.0, 8.6)}
# Weights at a time: a processor wants its temporaries in cache, and a GPU wants few launches.
CHUNK, GPU_CHUNK = 1 << 17, 1 << 21


def quantize(weight: Weight, kind: IsqKind, device: torch.device | None = None) -> Weight:
    """Symmetric, on `device` if that is a GPU. A matrix that is quantized already, or too ragged, stays."""
    bits, columns, home = BITS[kind], weight.columns, weight.codes.device
    group = gcd(columns, GROUPS[kind])
    if weight.kind != "plain" or group % GROUP_UNIT:
        return weight
    lead = weight.codes.shape[:-1]
    codes = torch.empty(*lead, columns * bits // 32, dtype=torch.int32, device=home)
    scales = torch.empty(*lead, columns // group, dtype=torch.float16, device=home)
    result = Weight(kind, codes, scales, bias=weight.bias)
    if codes.is_meta:
        return result
    device = device if device and device.type == "cuda" else home
    reaches = torch.tensor(REACHES[kind], device=device)

    def round_chunk(chunk: tuple[Tensor, ...]) -> None:
        source, words, steps = chunk
        fields, chosen = _round(source.to(device).float().reshape(-1, group), 1 << (bits - 1), reaches)
        words.copy_(pack_fields(fields.view(source.shape), bits))
        steps.copy_(chosen.view_as(steps))

    rows = max(1, (CHUNK if device.type == "cpu" else GPU_CHUNK) // columns)
    chunks = list(zip(*(_split_rows(each, rows) for each in (weight.codes, codes, scales)), strict=True))
    if device.type == "cpu":
        for_each(round_chunk, chunks)
    else:  # the stream belongs to this thread
        for chunk in chunks:
            round_chunk(chunk)
    return result


def _split_rows(tensor: Tensor, rows: int) -> list[Tensor]:  # [N, X] or [E, N, X] -> views [rows or fewer, X]
    matrices = [tensor] if tensor.dim() == 2 else tensor.unbind()
    return [piece for matrix in matrices for piece in matrix.split(rows)]


def _round(x: Tensor, middle: int, reaches: Tensor) -> tuple[Tensor, Tensor]:  # [G, group] -> uint8, [G, 1]
    """Round at each reach, fit the step to those codes by least squares, and keep the best step."""
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    # The codes reach one step further below the middle than above: give that end to the larger extreme.
    extremes = torch.where(high > -low, high, low)
    codes = (x * (reaches[:, None, None] / -extremes)).round_().clamp_(-middle, middle - 1)
    products, squares = (codes * x).sum(-1, keepdim=True), codes.mul_(codes).sum(-1, keepdim=True)
    fitted = products / squares
    best = (fitted * products).max(0, keepdim=True).indices  # the squared error is sum(x * x) minus this
    steps = fitted.gather(0, best)[0].nan_to_num_().half()
    fields = (x / steps.float()).nan_to_num_().round_().add_(middle).clamp_(0, 2 * middle - 1)
    return fields.int().to(torch.uint8), steps
