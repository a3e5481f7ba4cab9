"""Torch tensors from the bytes of mapped files. A rank holds in memory only the slices that it copies."""

import warnings
from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from candelabra.errors import CandelabraError
from candelabra.models.weights.workers import for_each
from candelabra.pretrained.sources.base import ModelSource
from candelabra.pretrained.sources.tensor_file import BLOCK, TensorFile

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
OS_PAGE = 1 << 12  # bytes
THREADED_COPY = 1 << 16  # a copy of fewer bytes takes less time than handing over the GIL
THREADED_READ = 1 << 22  # a view of fewer bytes is not worth starting threads for
COMPARED_AT_ONCE = 1 << 20  # values

# Files are mapped read-only, and torch warns that it has no read-only tensors.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


def dtype_of(file: TensorFile, name: str) -> torch.dtype:
    dtype = file.tensors[name].dtype
    if dtype not in DTYPES:
        raise CandelabraError(f"{name} holds {dtype}, a type that is not supported")
    return DTYPES[dtype]


def mapped_tensor(file: TensorFile, name: str, shape: Sequence[int | None] | None = None) -> Tensor:
    """A view of the file, not to be written to. It must have `shape`, in which None matches any length."""
    found = file.tensors[name].shape
    if shape is not None and not _fits(found, shape):
        wanted = ", ".join("any" if length is None else str(length) for length in shape)
        raise CandelabraError(f"{name} has the shape {list(found)}; config.json implies [{wanted}]")
    dtype = dtype_of(file, name)
    offset = file.offset(name, dtype.itemsize)
    return torch.frombuffer(file.data, dtype=dtype, count=prod(found), offset=offset).view(found)


def gather(source: ModelSource, names: Sequence[str], view: Tensor) -> Tensor:
    """Stack the same slice of each of these tensors, and read nothing else of them.

    `view` is that slice of a tensor on `meta` that stands for the whole stack.
    """
    if view.dim() == 3 and view.stride(1) < view.stride(2):  # stored transposed: copy it as it lies
        return gather(source, names, view.mT).mT
    size = view.element_size()
    shape, strides = tuple(view.shape[1:]), [stride * size for stride in view.stride()[1:]]
    start = int(view.storage_offset()) * size
    saved_size = dtype_of(source.file_of(names[0]), names[0]).itemsize  # the view may be of another type
    stack = np.empty((len(names), *shape), f"i{size}")  # unlike torch, numpy asks for huge pages

    def copy(index: int) -> None:
        file = source.tensors[names[index]]
        offset = file.offset(names[index], saved_size) + start
        stack[index] = np.ndarray(shape, stack.dtype, file.data, offset, strides)

    if stack[0].nbytes >= THREADED_COPY:
        for_each(copy, range(len(names)))
        source.release()
    else:
        for index in range(len(names)):
            copy(index)
    return torch.from_numpy(stack).view(view.dtype)


def page_in(view: Tensor) -> None:
    """Read a byte of every page under a mapped matrix, on several threads, so that the disk is kept busy."""
    view = view if view.stride(-1) == 1 else view.mT
    if view.nbytes > THREADED_READ:
        probes = view[..., :: OS_PAGE // view.element_size()]
        for_each(Tensor.clone, probes.tensor_split(min(len(view), 8)))


def read_ahead(file: TensorFile, prefix: str, part: int, parts: int) -> None:
    """Bring one part of the tensors under `prefix` into the page cache, by reading a byte of each block.

    numpy frees the GIL while the disk works.
    """
    blocks = np.array_split(np.array(file.blocks(prefix), int), parts)[part]
    np.frombuffer(file.data, np.uint8).take(blocks * BLOCK)


def are_equal(one: Tensor, other: Tensor) -> bool:
    """Piece by piece, so that tensors which differ are not read to their end."""
    if one.shape != other.shape:
        return False
    pieces = zip(one.flatten().split(COMPARED_AT_ONCE), other.flatten().split(COMPARED_AT_ONCE), strict=True)
    if one.dtype == other.dtype:
        return all(np.array_equal(_bytes(a), _bytes(b)) for a, b in pieces)
    return all(torch.equal(a.double(), b.double()) for a, b in pieces)


def _fits(found: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(found) == len(wanted) and all(n in (None, m) for n, m in zip(wanted, found, strict=True))


def _bytes(piece: Tensor) -> NDArray[np.uint8]:
    return piece.view(torch.uint8).numpy()
