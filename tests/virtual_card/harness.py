"""Run Python and the real command on virtual cards. The tests themselves stay on the CPU build of torch."""

import subprocess
from contextlib import contextmanager
from functools import cache
from textwrap import dedent

from testkit.server import process as server
from testkit.virtual_card import LOG_MARK, PYTHON, Cards, plug_in

COMMAND = PYTHON, "-m", "candelabra"
LIMITS = "--max-num-seqs", 2, "--max-num-batched-tokens", 32, "--max-model-len", 256
SMALL_STEPS = *LIMITS, "--disable-tuning"  # trials take long here, and the clock would choose by chance


def run(cards, *command, planted=(), **environment):
    with plug_in(cards) as machine:
        for fault in planted:
            machine.plant(fault)
        environment = machine.environment | {name: str(value) for name, value in environment.items()}
        return subprocess.run(
            list(map(str, command)), env=environment, cwd=machine.folder, capture_output=True, text=True
        )


def run_python(cards, source, **options):
    """Its lines of output."""
    result = run(cards, PYTHON, "-c", dedent(source), **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@contextmanager
def serve(cards, model, *flags, planted=(), **environment):
    """A rank on each card. The server has `machine`, and `refusals()`."""
    with plug_in(cards) as machine:
        for fault in planted:
            machine.plant(fault)
        flags = *server.ranks_flag(len(cards.archs)), *flags
        options = {"env": machine.environment | environment, "cwd": machine.folder}
        with server.serve(model, *flags, command=COMMAND, ready=False, **options) as running:
            running.wait_for_log("is ready after", seconds=1800)
            running.machine = machine
            running.refusals = lambda: [line for line in running.log().splitlines() if LOG_MARK in line]
            yield running


def oldest_arch():
    """The oldest card that these wheels serve."""
    return 70 if torch_cuda() == 12 else 75


@cache
def torch_cuda():
    return int(run_python(Cards(), "import torch; print(torch.version.cuda)")[0].partition(".")[0])
