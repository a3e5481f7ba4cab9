"""Run a launch that reached the driver on the PTX emulator."""

import ctypes
import struct
import zipfile
import zlib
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
    cubin: int, cubin_size: int, name: bytes, shape: Sequence[int], shared: int, parameters: int, size: int
) -> None:
    """The arguments are those of `Emulator` in native/hooks.cpp.

    The driver knows allocations and not tensors, so a kernel may touch all of each that it points into.
    """
    from testkit.emulator.runtime import Job  # only now, as it imports the package that is importing torch

    packed = ctypes.string_at(parameters, size)
    words = struct.unpack_from(f"{size // 8}Q", packed)
    memory = [_bytes_at(*extent) for extent in set(map(_allocation_of, words)) if extent]
    grid, block = tuple(shape[:3]), tuple(shape[3:6])
    job = Job(_program(cubin, cubin_size, name), grid, block, shared, packed, memory, RESIDENT_BLOCKS)
    job.run(check_shared=False, counting=False, reverse=False, max_loops=MAX_LOOPS)


@cache
def _program(cubin: int, size: int, name: bytes) -> "Program":
    """The driver gets only machine code. Its PTX lies beside it in the package's cache of kernels."""
    from candelabra.ops.cuda.compiler import cache_folder
    from testkit.emulator.program import assemble

    checksum = zlib.crc32(ctypes.string_at(cubin, size))
    for entry in (cache_folder() / "kernels").glob("*.zip"):
        with zipfile.ZipFile(entry) as archive:
            if checksum == archive.getinfo("cubin").CRC:
                return assemble(archive.read("ptx").decode(), name.decode())
    raise LookupError(f"the cubin of {name.decode()} is not in the cache of kernels")


def _allocation_of(address: int) -> tuple[int, ...]:
    """Its start and size, or nothing."""
    extent = (ctypes.c_size_t * 2)()
    return tuple(extent) if CARD.virtual_card_find(ctypes.c_void_p(address), extent) else ()


def _bytes_at(address: int, size: int) -> Tensor:
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
