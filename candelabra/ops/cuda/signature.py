"""A kernel's parameters, read from its PTX, and the packing of Python values into them.

The driver checks nothing: a double handed to a `float` parameter would arrive as garbage.
"""

import re
import struct
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

from torch import Tensor

from candelabra.errors import CandelabraError

Argument = Tensor | int | float | None

INTEGER_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}
FLOAT_CODES = {4: "f", 8: "d"}


class Parameter(NamedTuple):
    kind: str  # as in PTX: "u" or "s" for integers and pointers, "f" for floats, "b" for either
    size: int
    offset: int


class _Layout(NamedTuple):
    """How to pack one combination of Python types."""

    packer: struct.Struct
    tensors: list[int]
    nulls: list[int]
    integers: list[tuple[int, int]]  # index, half the range


class Signature:
    def __init__(self, ptx: str, name: str) -> None:
        entry = re.search(rf"\.entry\s+{re.escape(name)}\s*\(([^)]*)\)", ptx)
        if not entry:
            known = ", ".join(re.findall(r"\.entry\s+(\w+)", ptx)) or "none"
            raise CandelabraError(f'there is no extern "C" kernel {name} (found: {known})')
        self.name = name
        self.parameters: list[Parameter] = []
        self.size = 0
        self._layouts: dict[tuple[type, ...], _Layout] = {}
        for declaration in filter(str.strip, entry[1].split(",")):
            scalar = re.search(r"\.([usfb])(8|16|32|64)\b", declaration)
            if not scalar or "[" in declaration:
                raise CandelabraError(f"{name} takes a struct by value: pass pointers, integers and floats")
            size = int(scalar[2]) // 8
            offset = self.size + -self.size % size
            self.parameters.append(Parameter(scalar[1], size, offset))
            self.size = offset + size

    def pack(self, args: Sequence[Argument]) -> tuple[bytes, list[Tensor]]:
        """The parameter block, and the tensors that it points to."""
        types = tuple(map(type, args))
        layout = self._layouts.get(types) or self._layouts.setdefault(types, self._layout(types))
        values: list[Any] = list(args)
        tensors = [values[index] for index in layout.tensors]
        for index in layout.tensors:
            values[index] = values[index].data_ptr()
        for index in layout.nulls:
            values[index] = 0
        for index, half in layout.integers:  # PTX does not say which are signed, so both ranges pass
            if -half <= values[index] < 0:
                values[index] = int(values[index]) + 2 * half
        try:
            return layout.packer.pack(*values), tensors
        except (struct.error, OverflowError):
            numbers = [arg for arg in args if isinstance(arg, Real)]
            raise CandelabraError(f"{self.name}: one of {numbers} is too large for its parameter") from None

    def _layout(self, types: tuple[type, ...]) -> _Layout:
        if len(types) != len(self.parameters):
            raise CandelabraError(f"{self.name} takes {len(self.parameters)} arguments, not {len(types)}")
        codes = "<"
        tensors: list[int] = []
        nulls: list[int] = []
        integers: list[tuple[int, int]] = []
        for index, (given, (kind, size, offset)) in enumerate(zip(types, self.parameters, strict=True)):
            codes += "x" * (offset - struct.calcsize(codes))
            if issubclass(given, Tensor | None) and kind != "f" and size == 8:
                (tensors if issubclass(given, Tensor) else nulls).append(index)
                codes += "Q"
            elif issubclass(given, Integral) and kind != "f":
                integers.append((index, 1 << (8 * size - 1)))
                codes += INTEGER_CODES[size]
            elif issubclass(given, Real) and kind in "fb" and size in FLOAT_CODES:
                codes += FLOAT_CODES[size]
            else:
                raise CandelabraError(
                    f"{self.name}: argument {index} has type {given.__name__}, "
                    f"but its parameter is {kind}{8 * size}"
                )
        return _Layout(struct.Struct(codes), tensors, nulls, integers)
