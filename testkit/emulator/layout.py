"""Give a kernel's variables their addresses, and describe the memory that it may touch."""

from math import gcd
from typing import NamedTuple

import numpy

from testkit.emulator.arithmetic import WINDOWS

SPACES = ["generic", "global", "shared", "local", "const", "param"]  # as in registers.h
GAPS = {"shared": 1024, "local": 32}  # between variables, so that an overrun lands in none


class Region(NamedTuple):
    name: str
    space: str
    begin: int  # a generic address
    size: int
    pitch: int = 0  # if not 0, only the first `width` bytes of each row belong to it
    width: int = 0


def tensor_region(name, tensor):
    """A view's own elements. Of the gaps in a strided one, those between its innermost rows are left out."""
    if tensor.is_contiguous() or not tensor.numel():
        return Region(name, "global", tensor.data_ptr(), tensor.nbytes)
    item = tensor.element_size()
    axes = zip(tensor.stride(), tensor.shape, strict=True)
    axes = sorted((stride * item, length) for stride, length in axes if stride and length > 1)
    size, width = item + sum(stride * (length - 1) for stride, length in axes), item
    while axes and axes[0][0] == width:
        width *= axes.pop(0)[1]
    pitch = gcd(*(stride for stride, _ in axes))
    return Region(name, "global", tensor.data_ptr(), size, pitch if pitch > width else 0, width)


class Layout:
    """Each variable gets the alignment that it declares and no more, so that relying on luck is an error."""

    def __init__(self, parameters, variables):
        self.addresses = {}  # in each variable's own space
        self.regions = []
        self.ends = {"shared": 0, "local": 0, "param": 0}
        self._tables = []  # keeps their memory alive
        for parameter in parameters:
            self._place(parameter, "param")
        variables = [variable for variable in dict.fromkeys(variables) if variable not in parameters]
        shared = [variable for variable in variables if variable.space == "shared"]
        for variable in variables:
            if variable.space in ("global", "const"):
                self._place_table(variable)
            elif variable.size is not None:
                self._place(variable, "shared" if variable in shared else "local")
        self.static_shared = sum(variable.size or 0 for variable in shared)

        # All arrays of dynamic size are names for the same memory, which comes last.
        dynamic = [variable for variable in shared if variable.size is None]
        self.dynamic_start = self._next("shared", max([16, *(variable.alignment for variable in dynamic)]))
        self.addresses |= dict.fromkeys(dynamic, self.dynamic_start)
        self.ends["local"] += -self.ends["local"] % 16

    def dynamic_region(self, size):
        return Region("dynamic shared memory", "shared", WINDOWS["shared"] + self.dynamic_start, size)

    def _next(self, space, alignment):
        end = self.ends[space]
        if space == "param":
            return end + -end % alignment
        end += GAPS[space]
        return end + (alignment - end) % (2 * alignment)

    def _place(self, variable, space):
        offset = self._next(space, variable.alignment)
        self.ends[space] = offset + variable.size
        self.regions.append(Region(variable.name, space, WINDOWS[space] + offset, variable.size))
        self.addresses[variable] = offset if space == "shared" else WINDOWS[space] + offset

    def _place_table(self, variable):
        memory = numpy.zeros(variable.size + variable.alignment, numpy.uint8)
        start = -memory.ctypes.data % variable.alignment
        memory[start : start + len(variable.data)] = list(variable.data)
        self._tables.append(memory)
        self.addresses[variable] = memory.ctypes.data + start
        self.regions.append(Region(variable.name, "const", self.addresses[variable], variable.size))
