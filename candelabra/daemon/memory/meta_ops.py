"""Work with tensors on `meta`, which have shapes and no memory."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from candelabra.ops.interface import Ops, Program
from candelabra.ops.weight import Weight


class Ledger(TorchFunctionMode):
    """Counts the bytes of the tensors that were allocated on `meta` inside it and are still alive.

    It also works out three operators itself. For those, torch would import its compiler, which takes seconds.
    """

    def __init__(self) -> None:
        self._storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    @property
    def nbytes(self) -> int:
        return sum(storage.nbytes() for storage in self._storages)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__getitem__ and args[0].is_meta:
            tensor, index = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            for axis, chosen in enumerate(index):
                if isinstance(chosen, Tensor) and chosen.dim() == 1:
                    rest = tensor[(*index[:axis], slice(None), *index[axis + 1 :])]
                    from_end = any(item is ... for item in index[:axis])
                    return rest.index_select(axis - len(index) if from_end else axis, chosen)
        elif func in (torch.stack, torch.cat) and args[0][0].is_meta and not kwargs:
            axis = args[1] if args[1:] else 0
            parts = [part.unsqueeze(axis) for part in args[0]] if func is torch.stack else args[0]
            shape = list(parts[0].shape)
            shape[axis] = sum(part.shape[axis] for part in parts)
            return parts[0].new_empty(shape)
        result = func(*args, **(kwargs or {}))
        if func is torch.empty and result.is_meta:
            self._storages.add(result.untyped_storage())
        return result


class ShapeOps(Ops):
    """Takes memory as a CPU backend does, but on `meta`. Its ops are the interface's, which do nothing."""

    description = "shapes"
    device = torch.device("meta")

    def pack(self, parts: Sequence[Weight]) -> list[Weight]:
        return [part.map(self.upload) for part in parts]

    def record(self, step: Program) -> Program:
        step()
        return step


ShapeOps.__abstractmethods__ = frozenset()
