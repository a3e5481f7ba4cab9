from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from candelabra.errors import CandelabraError
from candelabra.ops.cpu.library import load
from candelabra.ops.cpu.memory import Arena
from candelabra.ops.cpu.packing import PackedMatrix
from candelabra.ops.cpu.program import NativeProgram
from candelabra.ops.interface import Ops, Program
from candelabra.ops.operands import Attention, Batch, DeltaNet, Mlp, Moe, Picks, SamplingTables
from candelabra.ops.weight import Weight

NO_MLP = Mlp((None, 0), (None, 0), 0)


class CpuOps(Ops):
    """Each op gives its arguments in the order of its kernel's struct in `csrc/`."""

    def __init__(self, threads: int, isa: str) -> None:
        super().__init__()
        library = load(isa)
        if library is None:
            raise CandelabraError(f"this installation has no {isa} CPU kernels")
        self.description = f"CPU, {isa} kernels, {threads} thread{'s' * (threads > 1)}"
        self._library, self._threads = library, threads
        self._arena = Arena()
        self._recording: NativeProgram | None = None

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if not prod(shape):
            return torch.empty(shape, dtype=dtype)
        return self._arena.take(prod(shape) * dtype.itemsize).view(dtype).view(*shape)

    def pack(self, parts: Sequence[Weight]) -> PackedMatrix:
        return PackedMatrix(self, parts)

    def record(self, step: Program) -> Program:
        self._recording = program = NativeProgram(self._library, self._threads)
        try:
            step()
        finally:
            self._recording = None
        return program

    def run(self, step: Program) -> None:
        self.record(step)()  # the pool stays awake, as it never waits for Python between kernels

    def call(self, kernel: str, *arguments: object) -> None:
        if self._recording is None:
            self.run(lambda: self.call(kernel, *arguments))
        else:
            self._recording.append(kernel, *arguments)

    def call_python(self, job: Program) -> None:
        """In its place among the kernels, in a replay too."""
        if self._recording is None:
            job()
        else:
            self._recording.pause_for(job)

    def embed(self, out: Tensor, table: PackedMatrix, first: int, scale: float, batch: Batch) -> None:
        self.call("embed", out, table, first, float(scale), len(batch.slots), _sized(batch))

    def add_norm(
        self, out: Tensor, residual: Tensor, x: Tensor | None, scale: float, weight: Tensor, eps: float
    ) -> None:
        self.call("add_norm", out, residual, x, float(scale), weight, float(eps), out.shape)

    def linear(self, out: Tensor, x: Tensor, matrix: PackedMatrix) -> None:
        self.call("linear", out, out.shape[1], x, x.shape, matrix)

    def mlp(self, out: Tensor, x: Tensor, mlp: Mlp) -> None:
        self.call("mlp", out, x, x.shape, mlp)

    def moe(self, out: Tensor, x: Tensor, moe: Moe) -> None:
        routed = moe.router, moe.experts, moe.count, moe.top_k, moe.renormalize
        self.call("moe", out, x, x.shape, routed, moe.shared or NO_MLP)

    def attention(self, out: Tensor, qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch) -> None:
        if layer.dim % 16 or layer.dim > 512:
            raise CandelabraError(
                f"attention heads must be a multiple of 16 wide, up to 512, not {layer.dim}"
            )
        self.call(
            "attention", out, qkv, layer, len(layer.frequencies), cache, cache.element_size(), _sized(batch)
        )

    def delta_net(
        self,
        out: Tensor,
        x: Tensor,
        layer: DeltaNet,
        window: Tensor,
        state: Tensor,
        batch: Batch,
        pending: Tensor | None = None,
    ) -> None:
        if layer.dim % 32 or layer.dim > 512:
            raise CandelabraError(f"DeltaNet heads must be a multiple of 32 wide, up to 512, not {layer.dim}")
        self.call("delta_net", out, x, layer, window, state, pending, _sized(batch))

    def gather(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        self.call("move_rows", out, None, x, index, out.shape)

    def scatter(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        self.call("move_rows", out, index, x, None, x.shape)

    def add_accepted(self, values: Tensor, rows: Tensor, tables: SamplingTables) -> None:
        self.call("add_accepted", values, values.shape, rows, tables.accepted)

    def sample(self, logits: Tensor, tables: SamplingTables, picks: Picks) -> None:
        widths = tables.seen.shape, tables.bias_tokens.shape[1], picks.tokens.shape[1]
        self.call("sample", logits, logits.shape[1:], widths, tables, picks)


def _sized(batch: Batch) -> tuple[object, ...]:
    return batch, len(batch.tokens), len(batch.starts) - 1, batch.page_table.shape[1]
