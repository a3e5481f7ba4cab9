"""Rounds a plain matrix to integer codes, with scales that are searched for the least squared error.

G counts the groups of a chunk. A block's result depends on no other block, and so not on how a matrix is cut.
"""

from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from candelabra.models.weights.formats.base import Scheme, empty_weight
from candelabra.models.weights.workers import for_each
from candelabra.ops.weight import BITS, GROUP_UNIT, Weight

# The trials below gain most of what a search over twenty would, on real weights.
# Without minimums, a trial is how many steps from zero a group's largest weight is put, by the codes' bits.
REACHES = {4: (7.3, 8.0, 8.6), 5: (15.0, 15.7, 16.4), 6: (30.0, 31.0, 32.0), 8: (127.0, 128.0)}
# With them, it is how many steps more than the codes have a group's range takes, and how far it is moved.
STRETCHES, SHIFTS = (-0.2, 0.3, 0.3, 0.8), (0.0, 0.2, -0.2, 0.0)
# Weights at a time: a processor wants its temporaries in cache, and a GPU wants few launches.
CHUNK, GPU_CHUNK = 1 << 17, 1 << 21
LEAST_IMPORTANCE = 1e-4  # of a column, against the most important one of its group
HALF_A_SUBNORMAL = 2.0**-25  # of fp16

Chunk = tuple[tuple[int | slice, ...], Tensor | None]  # the index of some rows, and their columns' importance


class Grid(NamedTuple):
    """The values that each group's codes stand for: code * step - minimum."""

    steps: Tensor  # [G, 1]
    minimums: Tensor | None = None  # [G, 1]


def fitted(scheme: Scheme, columns: int) -> Scheme:
    """With groups and blocks that divide `columns`. Blocks so small that they save nothing are dropped."""
    group, block = gcd(columns, scheme.group), gcd(columns, scheme.block or 1)
    return scheme._replace(group=group, block=block if block > 2 * group else 0)


def quantize(
    weight: Weight, scheme: Scheme, device: torch.device | None = None, protect_outliers: bool = False
) -> Weight:
    """On `device` if that is a GPU. A matrix that is quantized already, or too ragged, stays as it is.

    `protect_outliers` weighs the columns by `_importance`, for which `weight` must have all its rows.
    """
    scheme, home = fitted(scheme, weight.columns), weight.codes.device
    if weight.kind != "plain" or scheme.group % GROUP_UNIT:
        return weight
    result = empty_weight(scheme, weight.codes.shape, home)
    if not result.codes.is_meta:
        device = device if device and device.type == "cuda" else home
        _fill(result, weight.codes, scheme, device, protect_outliers)
    return result.replace(bias=weight.bias)


def _fill(result: Weight, source: Tensor, scheme: Scheme, device: torch.device, protect: bool) -> None:
    trials = torch.tensor([STRETCHES, SHIFTS] if scheme.minimums else REACHES[result.bits], device=device)
    rows = max(1, (CHUNK if device.type == "cpu" else GPU_CHUNK) // result.columns)
    experts: list[tuple[int, ...]] = [(index,) for index in range(len(source))] if source.dim() == 3 else [()]
    chunks: list[Chunk] = []
    for expert in experts:
        importance = _importance(source[expert].split(rows), scheme.group, device) if protect else None
        chunks += [((*expert, slice(row, row + rows)), importance) for row in range(0, result.rows, rows)]

    def round_chunk(chunk: Chunk) -> None:
        index, importance = chunk
        rounded = _round(source[index].to(device).float(), scheme, trials, importance).tensors()
        for name, tensor in result.tensors().items():
            target = tensor[index]
            target.copy_(rounded[name].view_as(target))

    if device.type == "cpu":
        for_each(round_chunk, chunks)
    else:  # the stream belongs to this thread
        for chunk in chunks:
            round_chunk(chunk)


def _importance(pieces: tuple[Tensor, ...], group: int, device: torch.device) -> Tensor:
    """How much each column's error counts: [K / group, group], and a group's add up to 1.

    A few inputs of a down projection are thousands of times as large as the rest, and their columns can cause
    most of a model's error. Such a column shows itself by a weight of many times the usual size.
    """
    peaks = torch.stack([piece.to(device).abs().amax(0) for piece in pieces]).amax(0).float().view(-1, group)
    shares = (peaks / peaks.amax(-1, keepdim=True)).nan_to_num_().square_().square_().add_(LEAST_IMPORTANCE)
    return shares / shares.sum(-1, keepdim=True)


def _round(matrix: Tensor, scheme: Scheme, trials: Tensor, importance: Tensor | None) -> Weight:  # [N, K]
    x, middle = matrix.reshape(-1, scheme.group), 1 << (BITS[scheme.kind] - 1)
    importance = None if importance is None else importance.repeat(len(matrix), 1)
    if scheme.minimums:
        grid = _search_with_minimums(x, middle, trials, importance, through_zero=bool(scheme.block))
    else:
        grid = _search(x, middle, trials, importance)
    groups = scheme.block // scheme.group
    scales, subscales, steps = _store(grid.steps, groups, torch.int8)
    weight = Weight(scheme.kind, x, scales, subscales=subscales)
    if grid.minimums is None:
        fields = (x / steps).nan_to_num_().round_().add_(middle)
    else:
        # The middle of the range stays in place when the step is rounded.
        wanted = grid.minimums + (steps - grid.steps) * (middle - 0.5)
        minimums, subminimums, stored = _store(wanted, groups, torch.uint8)
        weight = weight.replace(minimums=minimums, subminimums=subminimums)
        fields = (x + stored).div_(steps).nan_to_num_().round_()
    return weight.with_fields(fields.clamp_(0, 2 * middle - 1).short().to(torch.uint8).view(matrix.shape))


def _search(x: Tensor, middle: int, reaches: Tensor, importance: Tensor | None) -> Grid:  # [G, group] each
    """Round at each reach, fit the step to those codes by least squares, and keep the best step."""
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    # The codes reach one step further below the middle than above: give that end to the larger extreme.
    extremes = torch.where(high > -low, high, low)
    codes = (x * (reaches[:, None, None] / -extremes)).round_().clamp_(-middle, middle - 1)
    shares = codes if importance is None else codes * importance
    products, squares = _sum(shares * x), _sum(codes.mul_(shares))
    steps = products / squares
    best = (steps * products).max(0, keepdim=True).indices  # the squared error is sum(x * x) minus this
    return Grid(steps.gather(0, best)[0].nan_to_num_())


def _search_with_minimums(
    x: Tensor, middle: int, trials: Tensor, importance: Tensor | None, through_zero: bool
) -> Grid:  # x and importance [G, group]
    """The same, with a line fitted to each trial's codes. `through_zero` allows no negative minimum."""
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    if through_zero:
        low = low.clamp(max=0)
    top, (stretches, shifts) = 2 * middle - 1, trials[..., None, None]
    codes = (x - (low + high) / 2) * ((top + stretches) / (high - low))
    codes.add_(shifts).floor_().clamp_(-middle, middle - 1)
    if importance is None:
        mean, shares = x.mean(-1, keepdim=True), codes * (1 / x.shape[-1])
    else:
        mean, shares = _sum(x * importance), codes * importance
    mean_codes = _sum(shares)
    variances = _sum(codes.mul_(shares)) - mean_codes * mean_codes
    covariances = _sum(shares.mul_(x - mean))
    slopes = covariances / variances
    best = (slopes * covariances).max(0, keepdim=True).indices
    steps = slopes.gather(0, best)[0]
    minimums = steps * (mean_codes.gather(0, best)[0] + middle) - mean
    # No line fits a group whose codes are all alike. Its plain range serves.
    is_fitted = (steps > 0) & steps.isfinite() & (minimums >= 0 if through_zero else True)
    return Grid(torch.where(is_fitted, steps, (high - low) / top), torch.where(is_fitted, minimums, -low))


def _store(values: Tensor, groups: int, dtype: torch.dtype) -> tuple[Tensor, Tensor | None, Tensor]:
    """Values [G, 1] as an fp16 for each block of `groups` and a factor of `dtype` each, and what those give.

    If `groups` is 0, each value is an fp16 of its own.
    """
    if not groups:
        return values.half(), None, values.half().float()
    blocks, limits = values.view(-1, groups), torch.iinfo(dtype)
    # These are often subnormal. Rounded down, they would leave the largest value out of reach.
    units = (blocks.abs().amax(-1, keepdim=True) / limits.max + HALF_A_SUBNORMAL).half()
    factors = (blocks / units).nan_to_num_().round_().clamp_(limits.min, limits.max)
    return units, factors.to(dtype), (factors * units).view(-1, 1)


def _sum(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)
