"""Serve from another copy of this repository, to compare two versions of the code."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

THIS_CHECKOUT = Path(__file__).parents[1]


class Checkout:
    """A copy in which `scripts/setup` has been run, so that it has its own environment and kernels."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).resolve()
        self._python = [self.root / ".venv" / "bin" / "python", "-P"]
        self.command = [*self._python, "-m", "candelabra", "--cpu"]
        self.environment = os.environ | {"PYTHONPATH": str(self.root)}  # scripts/python has put ours there
        if not self._python[0].exists():
            sys.exit(f"{self.root} has no environment: run its scripts/setup")
        # An editable install finds the package of the kernels by its own record, whatever PYTHONPATH says.
        code = "import candelabra.ops.cpu as package; print(package.__file__)"
        found = subprocess.check_output([*self._python, "-c", code], env=self.environment, text=True)
        self._require_inside(found.strip())

    def check_ranks(self, server: psutil.Process) -> None:
        """Exit unless each rank runs this checkout's Python, with this checkout's kernels."""
        for rank in server.children():
            self._require_inside(rank.cmdline()[0])
            for mapped in rank.memory_maps():
                if "libkernels_" in mapped.path:
                    self._require_inside(mapped.path)

    def _require_inside(self, path: str) -> None:
        if not Path(path).is_relative_to(self.root):
            sys.exit(f"the server of {self.root} uses {path}: remove its .venv, and run its scripts/setup")
