"""Runs PTX on the CPU, behind the same launcher as a real card. See docs/emulator.md."""

from testkit.emulator.device import Emulator
from testkit.emulator.errors import EmulatorError
from testkit.emulator.runtime import Counts

__all__ = ["Counts", "Emulator", "EmulatorError"]
