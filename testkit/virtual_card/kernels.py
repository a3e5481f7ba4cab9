"""Run a launch that reached the driver on the PTX emulator."""

import ctypes
import struct
import zipfile
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from testkit.emulator.program import Program

CARD = ctypes.CDLL("libcuda.so.1")
CARD.virtual_card_find.restype = CARD.virtual_card_is_capturing.restype = ctypes.c_bool
RESIDENT_BLOCKS = 4
MAX_LOOPS = 20_000_000  # of one warp, after which its loop counts as endless


def emulate(
    name: bytes, code: int, code_size: int, shape: Sequence[int], shared: int, parameters: int, size: int
) -> None:
    """The arguments are those of `Emulator` in native/hooks.cpp.

    The driver knows allocations and not tensors, so a kernel may touch all of each that it points into.
    """
    from testkit.emulator.runtime import Job  # only now, as it imports the package that is importing torch

    packed = ctypes.string_at(parameters, size)
    words = struct.unpack_from(f"{size // 8}Q", packed)
    memory = [_bytes_at(*extent) for extent in set(map(_allocation_of, words)) if extent]
    grid, block = tuple(shape[:3]), tuple(shape[3:6])
    job = Job(_program(name, code, code_size), grid, block, shared, packed, memory, RESIDENT_BLOCKS)
    job.run(check_shared=False, counting=False, reverse=False, max_loops=MAX_LOOPS, watched=None)


@cache
def _program(name: bytes, code: int, size: int) -> "Program":
    """The driver gets only machine code. Its PTX lies beside it in the package's cache of kernels.

    Whole cubins cannot be compared: each names the working directory of the process that compiled it.
    """
    from candelabra.files import cache_folder
    from testkit.emulator.program import assemble

    machine_code = ctypes.string_at(code, size)
    for entry in (cache_folder() / "kernels").glob("*.zip"):
        with zipfile.ZipFile(entry) as archive:
            if b"'" + name + b"'" in archive.read("log") and machine_code in archive.read("cubin"):
                return assemble(archive.read("ptx").decode(), name.decode())
    raise LookupError(f"the code of {name.decode()} is not in the cache of kernels")


def _allocation_of(address: int) -> tuple[int, ...]:
    """Its start and size, or nothing."""
    extent = (ctypes.c_size_t * 2)()
    return tuple(extent) if CARD.virtual_card_find(ctypes.c_void_p(address), extent) else ()


def _bytes_at(address: int, size: int) -> Tensor:
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
