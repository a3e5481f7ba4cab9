"""The two halves of a weight format: how its tensors are laid out, and what its config says.

Most formats are both. But some tools save in the layouts of others and have only a config of their own,
and some layouts are shared by several tools.
"""

from abc import ABC, abstractmethod
from functools import partial
from typing import NamedTuple

import torch

from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError
from candelabra.models.weights.formats.entries import Rules, check_entries
from candelabra.models.weights.formats.matrix_tensors import MatrixTensors
from candelabra.models.weights.stored import Stored
from candelabra.ops.weight import BITS, Kind, Weight
from candelabra.pretrained.resolved import Json

INTEGER_KINDS: dict[int, Kind] = {4: "int4", 8: "int8"}  # by their bits


class Scheme(NamedTuple):
    """How a matrix is quantized: all that it takes to know its size in memory, or to generate one like it."""

    kind: Kind = "plain"
    group: int = 0  # columns that share a scale; 0 or less is all
    zeros: bool = False  # whether it has zero points
    dtype: torch.dtype = torch.bfloat16  # of a plain one
    block: int = 0  # if it has subscales, the columns that share an entry of `scales`
    minimums: bool = False
    levels: tuple[int, ...] = ()
    gain: bool = False  # whether an integer kind has one; the float kinds always do


PLAIN = Scheme()


class TensorLayout(ABC):
    """A way to save one matrix as tensors. The tensors choose it, so a checkpoint may mix layouts."""

    codes: tuple[str, ...]  # the suffixes that its main tensor may have
    optional: tuple[str, ...] = ()  # the suffixes of tensors that `read` does without

    @abstractmethod
    def matches(self, tensors: MatrixTensors) -> bool:
        """Whether these tensors are in this layout, by their names, types and shapes."""

    @abstractmethod
    def scheme(self, tensors: MatrixTensors, declared: Scheme) -> Scheme:
        """The scheme of what `read` would give, without reading it. `declared` is what the config says."""

    @abstractmethod
    def read(self, tensors: MatrixTensors, rows: int, columns: int, settings: Json) -> Stored:
        """The matrix [rows, columns]. `settings` is the quantization config as it applies to this one.

        Read the small tensors, but leave the codes to `Stored.fetch`: a rank needs only its shard of them.
        """


class QuantMethod(ABC):
    """A kind of `quantization_config`."""

    name: str  # its `quant_method`
    entries: Rules  # that it may hold. Any other is refused

    def check(self, config: Json) -> None:
        """Refuse what the tensors cannot show: other layouts and meanings under the same names and shapes."""
        check_entries(config, self.entries)

    def settings(self, config: Json, module: str) -> Json:
        """The config with its overrides for this module."""
        return config

    @abstractmethod
    def declared(self, config: Json, module: str) -> Scheme:
        """What the config says of this module. It is a good guess; only the tensors are certain."""


def empty_weight(scheme: Scheme, shape: tuple[int, ...], device: torch.device) -> Weight:
    *rows, columns = shape
    kind, empty = scheme.kind, partial(torch.empty, *rows, device=device)
    if kind == "plain":
        return Weight(kind, empty(columns, dtype=scheme.dtype))
    group = scheme.group if scheme.group > 0 else columns
    groups, blocks = ceil_div(columns, group), ceil_div(columns, scheme.block or group)
    code_bits = 8 if BITS[kind] == 8 else 4
    high_bytes = columns * (BITS[kind] - code_bits) // 8
    return Weight(
        kind,
        codes=empty(columns * code_bits // 32, dtype=torch.int32),
        high_bits=empty(high_bytes, dtype=torch.uint8) if high_bytes else None,
        scales=empty(blocks, dtype=torch.float8_e4m3fn if kind == "fp4" else torch.float16),
        subscales=empty(groups, dtype=torch.int8) if scheme.block else None,
        minimums=empty(blocks, dtype=torch.float16) if scheme.minimums else None,
        subminimums=empty(groups, dtype=torch.uint8) if scheme.minimums and scheme.block else None,
        zeros=empty(groups, dtype=torch.uint8) if scheme.zeros else None,
        gain=empty(dtype=torch.float32) if scheme.gain or kind in ("fp4", "fp8") else None,
        levels=scheme.levels,
    )


def integer_scheme(bits: int, group: int, symmetric: bool) -> Scheme:
    """From a config's entries, in which 16 bits or more mean that the module was left alone."""
    if bits >= 16:
        return PLAIN
    if bits not in INTEGER_KINDS:
        raise CandelabraError(f"{bits}-bit weights are not supported, only 4-bit and 8-bit ones")
    return Scheme(INTEGER_KINDS[bits], group, zeros=not symmetric)


def require_config(tensors: MatrixTensors, settings: Json) -> None:
    """For a layout whose tensors have the names and types of others that we do not read."""
    if not settings:
        raise CandelabraError(f"{tensors.name} is quantized, but config.json has no `quantization_config`")
