"""The process behind `candelabra check`. It reads a `Launch`, and answers with one line of findings."""

import os
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from candelabra.comm.messages import Launch
from candelabra.daemon import startup
from candelabra.daemon.memory.advice import refusal
from candelabra.daemon.memory.planner import Plan, Planner
from candelabra.daemon.platforms.base import Platform
from candelabra.daemon.platforms.gpu import GpuPlatform
from candelabra.daemon.step.runner import Runner
from candelabra.errors import CandelabraError
from candelabra.limits import CONNECTING, CONNECTING_ADVICE
from candelabra.models.config import read_config
from candelabra.models.weights.shapes import read_shapes
from candelabra.ops.cuda.compiler import compile_variants
from candelabra.ops.cuda.driver import AbsentGpu

NO_WEIGHTS = "the weights are not here, so their formats are those that config.json declares"
NO_ANSWER = f"the first all-reduce did not return in {CONNECTING} s. {CONNECTING_ADVICE}"


class AssumedPlatform(GpuPlatform):
    """A card that the user described and this machine lacks. Its kernels are compiled, but not loaded."""

    def prepare(self, stand_in: Runner) -> None:
        compile_variants((kernel.variant for kernel in self._kernels[stand_in.ops]), self._gpu.arch)


class Checker:
    """Goes through a rank's start-up as far as the memory plan and the kernels, and reads no weight."""

    def __init__(self, launch: Launch, assumed: list[int]) -> None:
        """`assumed` is the architecture and the bytes of a card to plan for, or empty for real devices."""
        self._launch, self._assumed = launch, assumed
        self._findings: dict[str, Any] = {"plans": {}, "notices": []}  # the fields of cli.check.Findings
        self._output = os.dup(1)
        os.dup2(2, 1)  # NCCL logs to standard output

    def run(self) -> NoReturn:
        launch, settings = self._launch, self._launch.settings
        try:
            config = read_config(Path(settings.model), settings.yarn_factor, settings.overrides)
            platform = self._open()
            self._findings["notices"] = platform.notices  # connecting may add to them
            shapes = read_shapes(Path(settings.model), config, settings.overrides)
            platform.notices += shapes.saved.notices() if shapes.saved else [NO_WEIGHTS]
            planner = Planner(platform, config, shapes)
            # Real cards have a checker each. Otherwise this one plans for all ranks.
            is_alone = self._assumed or settings.cpu
            plans = dict(enumerate(planner.plan_all(settings))) if is_alone else self._plan_own(planner)
            for rank, plan in plans.items():
                self._findings["plans"][rank] = _describe(platform, plan)
            for rank, plan in plans.items():
                if not plan.fits:
                    self._answer(f"rank {rank}: {refusal(planner, settings, plan)}")
            for plan in plans.values():
                platform.prepare(plan.footprint.runner)
        except CandelabraError as error:
            self._answer(f"rank {launch.rank}: {error}")
        self._answer()

    def _open(self) -> Platform:
        if not self._assumed:
            return startup.open_platform(self._launch)
        arch, size = self._assumed
        return AssumedPlatform(self._launch.settings, 0, AbsentGpu(arch, size=size))

    def _plan_own(self, planner: Planner) -> dict[int, Plan]:
        rank = self._launch.rank
        deadline = threading.Timer(CONNECTING, self._answer, [f"rank {rank}: {NO_ANSWER}"])
        deadline.daemon = True
        deadline.start()
        group = startup.connect(planner.platform, self._launch)
        deadline.cancel()
        return {rank: startup.agree(planner, self._launch.settings, group)}

    def _answer(self, error: str = "") -> NoReturn:
        os.write(self._output, msgspec.json.encode(self._findings | {"error": error}) + b"\n")
        exit_with_parent()  # the other ranks may still be inside a collective with this one


def _describe(platform: Platform, plan: Plan) -> dict[str, object]:
    sizes = {"weights": plan.footprint.weights, "working": plan.footprint.working, "cache": plan.cache}
    return {"device": platform.ops.description, "free": max(plan.room, 0), "capacity": plan.capacity, **sizes}


def exit_with_parent() -> NoReturn:
    """Standard input is a pipe from the parent, which closes however that ends."""
    while os.read(0, 1):
        pass
    os._exit(0)


def main() -> NoReturn:
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    Checker(launch, [int(word) for word in sys.argv[1:]]).run()


if __name__ == "__main__":
    main()
