"""A list of kernel calls that runs as one native call, with the GIL released. See `csrc/program.h`."""

import ctypes
import struct
from collections.abc import Callable
from dataclasses import fields, is_dataclass

from torch import Tensor


class Words:
    """Values laid out as a C struct whose every field has eight bytes."""

    def __init__(self, *values: object) -> None:
        self.data = bytearray()
        self._held: list[object] = []  # keeps alive what `data` points to
        self.add(*values)

    def add(self, *values: object) -> None:
        """Tuples and dataclasses are flattened in order. None is a null pointer."""
        for value in values:
            if isinstance(value, Tensor):
                if not value.is_contiguous():
                    raise ValueError("the CPU kernels take contiguous tensors")
                self._held.append(value)
                self.data += struct.pack("q", value.data_ptr())
            elif isinstance(value, int | None):
                self.data += struct.pack("q", value or 0)
            elif isinstance(value, float):
                self.data += struct.pack("d", value)
            elif isinstance(value, Words):
                self.data += value.data
                self._held.append(value)
            elif isinstance(value, tuple):
                self.add(*value)
            elif is_dataclass(value):
                for field in fields(value):
                    item = getattr(value, field.name)
                    self.add(float(item) if field.type is float else item)
            else:
                raise TypeError(f"the CPU kernels take no {type(value).__name__}")

    def __len__(self) -> int:
        return len(self.data) // 8


class NativeProgram:
    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self._library, self._threads = library, threads
        self._words = Words()
        self._pauses: list[tuple[Words, Callable[[], None]]] = []  # each after its kernels

    def append(self, name: str, *arguments: object) -> None:
        op = ctypes.c_long.in_dll(self._library, f"op_{name}")
        words = Words(*arguments)
        if len(words) != op.value:
            raise TypeError(f"the CPU kernel {name} takes {op.value} words, not {len(words)}: rebuild it")
        self._words.add(ctypes.addressof(op), words)

    def pause_for(self, job: Callable[[], None]) -> None:
        self._pauses.append((self._words, job))
        self._words = Words()

    def __call__(self) -> None:
        for words, job in self._pauses:
            self._run(words)
            job()
        self._run(self._words)

    def _run(self, words: Words) -> None:
        self._library.run_program(bytes(words.data), len(words), self._threads)
