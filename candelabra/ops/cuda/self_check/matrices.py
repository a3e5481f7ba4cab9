"""Matrices that are as large as the model's on the card, and small on the host.

The reference would take minutes over a whole LM head. So a matrix repeats a few random rows, and each expert
starts one row later. The card multiplies all of it, and the reference only those few rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import isqrt
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from candelabra.ops.cuda.forms import CHUNK, Form
from candelabra.ops.cuda.packing import Packed
from candelabra.ops.interface import Ops
from candelabra.ops.operands import Batch, Matrix
from candelabra.ops.reference import random_inputs
from candelabra.ops.reference.backend import ReferenceOps
from candelabra.ops.weight import Weight

DISTINCT_ROWS = 61  # a prime, so that a row, a tile or an expert that is taken for another shows


class PartShape(NamedTuple):
    """All of a `Packed` but its values."""

    form: Form
    experts: int  # 0 for a single matrix
    rows: int
    columns: int
    padded: int  # the columns stored, if the inputs are permuted; else 0
    bias: bool
    gain: bool


MatrixShape = tuple[PartShape, ...]


def shape_of(matrix: list[Packed], columns: int) -> MatrixShape:
    def part_shape(part: Packed) -> PartShape:
        padded = 0 if part.perm is None else part.chunks * CHUNK // part.form.group * part.form.group
        return PartShape(
            form=part.form,
            experts=len(part.codes) if part.codes.dim() == 3 else 0,
            rows=part.rows,
            columns=columns,
            padded=padded,
            bias=part.bias is not None,
            gain=part.gain is not None,
        )

    return tuple(map(part_shape, matrix))


@dataclass(frozen=True)
class Repeated:
    """Row n of expert e is row (n + e) % base.rows of the base, and its permutation is rolled by e."""

    base: Weight
    rows: int
    experts: int

    @cached_property
    def values(self) -> Tensor:
        return self.base.dequantize()

    def base_rows(self, count: int, expert: int) -> Tensor:
        return (torch.arange(count) + expert) % self.base.rows

    def pack(self, ops: Ops) -> list[Packed]:
        """One period goes to the card, and is repeated there."""
        experts, perm = range(self.experts), self.base.perm
        period = self.base.replace(perm=None)
        if experts:
            rows = torch.stack([self.base_rows(period.rows, expert) for expert in experts])
            period = period.map(lambda tensor: tensor[rows])
            perm = None if perm is None else torch.stack([perm.roll(expert) for expert in experts])
        period = period.map(ops.upload)
        if not experts:  # an LM head has thousands of periods, and packing makes a copy for each part
            run = isqrt(self.rows // period.rows)
            period = period.map(lambda tensor: tensor.expand(run, *tensor.shape).flatten(0, 1))
        times, left = divmod(self.rows, period.rows)
        rest = period.map(lambda tensor: tensor.narrow(1 if experts else 0, 0, left))
        parts = [period.replace(perm=perm)] * times + [rest.replace(perm=perm)] * bool(left)
        packed: list[Packed] = ops.pack(parts)
        return packed


def random_matrix(shape: MatrixShape, distinct_rows: int = DISTINCT_ROWS) -> list[Repeated]:
    def random_part(part: PartShape) -> Repeated:
        form, stored = part.form, part.padded or part.columns
        base = random_inputs.weight(
            "bf16" if form.kind == "plain" else form.kind,
            min(part.rows, distinct_rows),
            part.columns,
            group=min(form.group, stored),
            zeros=form.zeros,
            padded=part.padded,
            bias=part.bias,
            gain=part.gain,
            block=min(form.block, stored) if form.subscales else None,
            minimums=form.minimums,
            levels=form.levels,
        )
        return Repeated(base, part.rows, part.experts)

    return [random_part(part) for part in shape]


def pack(ops: Ops, matrix: list[Repeated]) -> Matrix:
    if isinstance(ops, RepeatingReference):
        return matrix
    return [packed for part in matrix for packed in part.pack(ops)]


class RepeatingReference(ReferenceOps):
    """The reference, for matrices that are lists of `Repeated`."""

    def multiply(self, x: Tensor, matrix: Matrix, expert: int | None = None) -> Tensor:
        outputs, shift = [], expert or 0
        for part in matrix:
            inputs = x if part.base.perm is None else F.pad(x, (0, 1))[:, part.base.perm.roll(shift)]
            outputs.append(F.linear(inputs, part.values, part.base.bias)[:, part.base_rows(part.rows, shift)])
        return torch.cat(outputs, 1)

    def embed(self, out: Tensor, table: Matrix, first: int, scale: float, batch: Batch) -> None:
        [part] = table

        def in_base(tokens: Tensor) -> Tensor:
            is_held = (tokens >= first) & (tokens < first + part.rows)
            return torch.where(is_held, first + (tokens - first) % part.base.rows, tokens)

        folded = replace(batch, tokens=in_base(batch.tokens), last_tokens=in_base(batch.last_tokens))
        super().embed(out, [part.base], first, scale, folded)
