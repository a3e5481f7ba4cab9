"""An opcode's modifiers. Each must be claimed by the code that gives it meaning, or it is an error."""

import re

from testkit.emulator.errors import EmulatorError

TYPE = re.compile(r"pred|[usb](8|16|32|64)|f32|f64|tf32|b?f16(x2)?|e4m3x2|e5m2x2")


class Opcode:
    def __init__(self, text):
        self.name, *words = text.split(".")
        self.types = [word for word in words if TYPE.fullmatch(word)]
        self._modifiers = [word for word in words if not TYPE.fullmatch(word)]

    def __contains__(self, modifier):
        return modifier in self._modifiers

    @property
    def type(self):
        if len(self.types) != 1:
            raise EmulatorError(f"unknown form of {self.name}")
        return self.types[0]

    def take(self, *choices):
        """Claim and return whichever of these modifiers comes first, or None."""
        for modifier in self._modifiers:
            if modifier in choices:
                self._modifiers.remove(modifier)
                return modifier
        return None

    def need(self, *choices):
        if modifier := self.take(*choices):
            return modifier
        raise EmulatorError(f"unknown form of {self.name}: expected one of {', '.join(choices)}")

    def ignore(self, pattern):
        self._modifiers = [modifier for modifier in self._modifiers if not re.fullmatch(pattern, modifier)]

    def finish(self):
        if self._modifiers:
            raise EmulatorError(f"unknown modifier .{self._modifiers[0]}")


def width(kind):
    """In bits."""
    if kind in ("e4m3x2", "e5m2x2"):
        return 16
    return 32 if kind == "pred" or kind.endswith("x2") else int(kind.lstrip("usbft"))


def is_integer(kind):
    return kind[0] in "us" or (kind[0] == "b" and kind[1] != "f")
