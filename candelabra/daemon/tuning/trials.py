"""Check and time an optional path beside the plain one, on the loaded model."""

from functools import cached_property
from time import perf_counter

import torch
from torch import Tensor

from candelabra.comm.collectives import Alone
from candelabra.daemon.graph_check import find_graph_fault
from candelabra.daemon.step.runner import Runner
from candelabra.daemon.tuning.chooser import Flaw
from candelabra.daemon.tuning.options import Option
from candelabra.daemon.votes import on_any_rank, sum_over_ranks
from candelabra.limits import NULL
from candelabra.models.layers.residual import ResidualStream
from candelabra.ops.cuda.backend import CudaOps
from candelabra.ops.cuda.launcher import Kernel
from candelabra.ops.cuda.product import DECODE_TOKENS
from candelabra.ops.cuda.self_check.comparison import CASES
from candelabra.ops.cuda.trace import NORMED_PRODUCTS, Call, trace
from candelabra.ops.cuda.tuning import Tuning
from candelabra.ops.interface import AddNorm, Program
from candelabra.ops.reference import random_inputs

PRODUCTS = "linear", *NORMED_PRODUCTS
PREFILL_LAYERS = 4  # their products stand for a whole prefill, which would take seconds on a small card
ROUNDS = 3


class ModelTrials:
    """`Trials` on a runner whose cache has a page and a slot. No request may be running.

    A decode step is timed whole, as a graph, so its weights never stay in the card's cache.
    """

    def __init__(self, runner: Runner) -> None:
        assert isinstance(runner.ops, CudaOps)
        self._runner, self._ops, self._group = runner, runner.ops, runner.model.group
        self._calls: dict[int, list[Call]] = {}  # by the tokens of the step

    def on_any_rank(self, condition: bool) -> bool:
        return on_any_rank(self._ops, self._group, condition)

    def is_possible(self, option: Option, base: Tuning) -> bool:
        tuning = option.applied_to(base)
        if option.tokens > sum(self._runner.largest_step):
            return False
        if option.tokens > DECODE_TOKENS:
            return self.on_any_rank(
                self._kernels(option.tokens, tuning) != self._kernels(option.tokens, base)
            )
        return not self.on_any_rank(tuning.overlap and self._ops.gpu.arch < 90) and self._has_graphs

    def find_flaw(self, option: Option, base: Tuning) -> Flaw | None:
        tuning, calls = option.applied_to(base), self._products(option.tokens)
        is_right = is_available = True
        try:
            for call in {(call.op, CASES[call.op](*call.arguments)): call for call in calls}.values():
                for wanted, got in zip(self._outputs(call, base), self._outputs(call, tuning), strict=True):
                    is_right &= bool((got - wanted).norm() <= option.tolerance * wanted.norm())
        except (RuntimeError, ValueError):  # from torch. After a fault of the card, the vote below raises too
            is_available = False
        if self.on_any_rank(not is_available):
            return "unavailable"
        if self.on_any_rank(not is_right):
            return "wrong"
        # Launches overlap only in a graph, so this holds them to launches that do not.
        return "wrong" if option.tokens <= DECODE_TOKENS and self._has_graph_fault(tuning) else None

    def gain(self, option: Option, base: Tuning) -> float:
        programs = [self._program(option.tokens, tuning) for tuning in (base, option.applied_to(base))]
        # They take turns, as a card's clock drifts. The first round uploads the graphs.
        rounds = [[self._seconds(program) for program in programs] for _ in range(1 + ROUNDS)]
        best = [min(times) for times in zip(*rounds[1:], strict=True)]
        without, with_option = sum_over_ranks(self._ops, self._group, best)
        return without / with_option - 1

    @cached_property
    def _has_graphs(self) -> bool:
        return self._ops.graphs and not self._has_graph_fault(Tuning())

    def _has_graph_fault(self, tuning: Tuning) -> bool:
        with self._ops.tuned(tuning):
            self._runner.dry_run_program([1])()  # a recording cannot grow the buffers
            self._runner.forget_recordings()
            return bool(find_graph_fault(self._runner))

    def _products(self, tokens: int) -> list[Call]:
        """The calls of a step's matrix products. They have no collectives, so a rank can run them alone."""
        if tokens not in self._calls:
            with trace(self._ops) as calls:
                if tokens > DECODE_TOKENS:
                    self._call_first_layers(tokens)
                else:
                    self._runner.dry_run_program([1] * tokens)()
            self._calls[tokens] = [call for call in calls if call.op in PRODUCTS]
        return self._calls[tokens]

    def _call_first_layers(self, tokens: int) -> None:
        """Nothing is launched or sent."""
        ops, model = self._ops, self._runner.model
        x = ResidualStream(ops, Alone(), model.config, ops.empty([tokens, model.config.hidden], ops.dtype))
        batch = random_inputs.batch(ops, [(NULL, 0, tokens)])
        with ops.launch.dry():
            for layer, cache in zip(model.layers[:PREFILL_LAYERS], self._runner.cache.layers, strict=False):
                layer.forward(x, cache, batch)

    def _kernels(self, tokens: int, tuning: Tuning) -> list[Kernel]:
        calls = self._products(tokens)
        with self._ops.tuned(tuning), self._ops.launch.dry(), self._ops.launch.watch() as kernels:
            for call in calls:
                getattr(self._ops, call.op)(*call.arguments)
        return kernels

    def _outputs(self, call: Call, tuning: Tuning) -> list[Tensor]:
        """What the call makes of seeded inputs. Its tokens differ in size, so a misplaced scale shows."""
        out, x, *rest = call.arguments
        generator = torch.Generator(self._ops.device).manual_seed(0)
        out.zero_()
        for tensor in (rest[0].residual, rest[0].update) if isinstance(rest[0], AddNorm) else (x,):
            if tensor is not None:
                sizes = tensor.new_empty(len(tensor), 1).uniform_(0.1, 2, generator=generator)
                tensor.normal_(generator=generator).mul_(sizes)
        with self._ops.tuned(tuning):
            residual = getattr(self._ops, call.op)(*call.arguments)
        return [tensor.to(torch.float32, copy=True) for tensor in (out, residual) if tensor is not None]

    def _program(self, tokens: int, tuning: Tuning) -> Program:
        def products() -> None:
            with self._ops.tuned(tuning):
                for call in self._products(tokens):
                    getattr(self._ops, call.op)(*call.arguments)

        if tokens > DECODE_TOKENS:
            return products
        with self._ops.tuned(tuning):
            step = self._runner.dry_run_program([1] * tokens)
            step()  # grows the buffers
            return self._ops.record(step)

    def _seconds(self, program: Program) -> float:
        sum_over_ranks(self._ops, self._group, [0])  # waits for the card, and for the other ranks
        started = perf_counter()
        program()
        self._ops.counters(1)[0].item()  # waits for the card
        return perf_counter() - started
