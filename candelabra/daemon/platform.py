"""What start-up needs from the device that a rank runs on."""

from pathlib import Path
from typing import Protocol

from candelabra.comm.collectives import Collectives
from candelabra.daemon.runner import Runner
from candelabra.models.config import ModelConfig
from candelabra.ops.interface import Ops


class Platform(Protocol):
    ops: Ops
    notices: list[str]  # for the user
    max_num_seqs: int  # defaults that suit the device
    max_num_batched_tokens: int

    def connect(self, directory: Path) -> Collectives:
        """Join the other ranks."""

    def preflight(self, config: ModelConfig) -> None:
        """Raise now, before any weight is read, if this model cannot run here."""

    def warm_up(self, runner: Runner) -> None:
        """Make the runner allocate all that its steps will need."""

    def cache_budget(self) -> int:
        """Bytes that this rank's cache may take, after the warm-up."""

    def finish(self, runner: Runner) -> None:
        """The runner has its cache. Do the last things that a first request should not wait for."""
