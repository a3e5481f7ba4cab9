"""Runs PTX on the CPU, behind the same launcher as a real card. See docs/emulator.md."""

from tests.emulator.device import Emulator
from tests.emulator.errors import EmulatorError
from tests.emulator.runtime import Counts

__all__ = ["Counts", "Emulator", "EmulatorError"]
