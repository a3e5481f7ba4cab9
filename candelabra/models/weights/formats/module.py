"""The tensors that make up one matrix, or the same matrix of every expert."""

from collections.abc import Sequence

import torch
from torch import Tensor

from candelabra.errors import CandelabraError
from candelabra.models.weights.checkpoint import Checkpoint
from candelabra.models.weights.workers import for_each

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
PAGE, PIECE = 1 << 12, 1 << 22  # bytes


class Module:
    """A reader names a tensor by its suffix and gives one matrix's shape; a stack brings its leading axis.

    A `*` in the name stands for each expert's number: such tensors are saved apart, and read as a stack.
    If `dry`, all tensors are on `meta`.
    """

    def __init__(self, checkpoint: Checkpoint, name: str, shape: Sequence[int], dry: bool = False) -> None:
        *self.stack, self.rows, self.columns = shape
        self._checkpoint, self._dry, self._apart = checkpoint, dry, "*" in name
        self._names = [name.replace("*", str(i)) for i in range(shape[0])] if self._apart else [name]
        self.name = self._names[0]
        self._bare = self.name in checkpoint  # stacked experts have no `.weight`
        self._saved_stack = [] if self._apart else self.stack
        self._codes: list[str] = []

    def has(self, suffix: str) -> bool:
        found = {name in self._checkpoint for name in self._tensors(suffix)}
        self._require_alike(len(found) == 1, suffix)
        return found.pop()

    def shape(self, suffix: str) -> tuple[int, ...]:
        return self._checkpoint.entry(self.name + self._ending(suffix)).shape[len(self._saved_stack) :]

    def dtype(self, suffix: str) -> torch.dtype:
        name = self.name + self._ending(suffix)
        return self._checkpoint.tensor(name, *self._checkpoint.entry(name).shape).dtype

    def tensor(self, suffix: str, *shape: int | None, dtypes: Sequence[torch.dtype] = FLOATS) -> Tensor:
        """One of the small tensors, whole."""
        names = self._tensors(suffix)
        return self._read(names, self._open(names, shape, dtypes))

    def scalar(self, suffix: str) -> Tensor:  # [1] fp32
        return self.tensor(suffix, *(1 for _ in self.shape(suffix))).float().view(*self.stack, 1)

    def codes(self, suffix: str, *shape: int | None, dtypes: Sequence[torch.dtype] = FLOATS) -> Tensor:
        """The large tensor, not yet read: take views of it, and `fetch` the last."""
        self._codes = self._tensors(suffix)
        return self._open(self._codes, shape, dtypes)

    def words(self, suffix: str, bits: int, dtype: torch.dtype) -> Tensor:  # [N, K * bits / 32] int32
        """`codes` that lie along the inputs, lowest field first."""
        if self.columns * bits % 32:
            raise CandelabraError(f"{self.name} has {self.columns} inputs, no multiple of {32 // bits}")
        width = self.columns * bits // 8 // dtype.itemsize
        return self.codes(suffix, self.rows, width, dtypes=[dtype]).view(torch.int32)

    def fetch(self, view: Tensor) -> Tensor:
        if not self._apart and not self._dry:
            _touch(view)
        return self._read(self._codes, view)

    def _ending(self, suffix: str) -> str:
        return suffix.removeprefix("weight") if self._bare and suffix.startswith("weight") else f".{suffix}"

    def _tensors(self, suffix: str) -> list[str]:
        ending = self._ending(suffix)
        return [name + ending for name in self._names]

    def _open(self, names: list[str], shape: Sequence[int | None], dtypes: Sequence[torch.dtype]) -> Tensor:
        tensor = self._checkpoint.tensor(names[0], *self._saved_stack, *shape)
        if tensor.dtype not in dtypes:
            raise CandelabraError(f"{names[0]} holds {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        if not self._apart:
            return tensor.to("meta") if self._dry else tensor
        forms = {(entry.dtype, entry.shape) for entry in map(self._checkpoint.use, names)}
        self._require_alike(len(forms) == 1, names[0].removeprefix(f"{self.name}."))
        return torch.empty(len(names), *tensor.shape, dtype=tensor.dtype, device="meta")

    def _read(self, names: list[str], view: Tensor) -> Tensor:
        return self._checkpoint.gather(names, view) if self._apart and not self._dry else view

    def _require_alike(self, alike: bool, suffix: str) -> None:
        if not alike:
            raise CandelabraError(f"{self.name}.{suffix} is not like that of every other expert")


def _touch(view: Tensor) -> None:
    """Read a byte of every page on several threads, so that the disk is kept busy."""
    view = view if view.stride(-1) == 1 else view.mT
    if view.nbytes > PIECE:
        probes = view[..., :: PAGE // view.element_size()]
        for_each(Tensor.clone, probes.tensor_split(min(len(view), 8)))
