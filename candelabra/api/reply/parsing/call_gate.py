"""Keep a call that is not whole from reaching a client as one to run."""

from collections.abc import Collection, Mapping

import jiter
import msgspec

from candelabra.api.http.transport import Json
from candelabra.api.reply.parsing.pieces import ParsedCall, Piece
from candelabra.api.tools import INPUT


def whole_arguments(text: str) -> Json | None:
    """The arguments, if the text is one complete JSON object."""
    try:
        value = jiter.from_json(text.encode(), allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def custom_input(text: str) -> str:
    """The free text in the arguments of a call to a custom tool."""
    arguments = whole_arguments(text) or {}
    value = arguments.get(INPUT, next(iter(arguments.values()), ""))  # a model may give it another name
    return value if isinstance(value, str) else text


class CallGate:
    """Holds back each call until it is known to be whole, and passes nothing after one that is not.

    A call to an `eager` tool goes out as it is written. Only its closing brace waits, so the arguments
    that a client has received are valid JSON exactly if the call is whole.
    """

    def __init__(self, eager: Collection[str], argument_types: Mapping[str, type]) -> None:
        self._eager, self._argument_types = eager, argument_types
        self._call: ParsedCall | None = None  # the one that is being written
        self._pieces: list[Piece] = []  # of that call
        self._passed = 0  # how many of those have gone out
        self.broken: ParsedCall | None = None  # once set, the reply must end

    def feed(self, pieces: list[Piece], last: bool) -> list[Piece]:
        passed: list[Piece] = []
        for piece in pieces:
            if self._call and piece.call is not self._call:
                passed += self._settle(self._call)
                if self.broken:
                    return passed
            self._call = piece.call
            if piece.call:
                self._pieces.append(piece)
            else:
                passed.append(piece)
        if self._call and (last or self._call.whole):
            passed += self._settle(self._call)
        elif self._call and self._call.name in self._eager and not self._pieces[-1].text.endswith("}"):
            passed += self._pieces[self._passed :]
            self._passed = len(self._pieces)
        return passed

    def _settle(self, call: ParsedCall) -> list[Piece]:
        """What is left to pass of a call that has ended."""
        arguments, held = "".join(piece.text for piece in self._pieces), self._pieces[self._passed :]
        self._call, self._pieces, self._passed = None, [], 0
        if call.whole and self._is_valid(call.name, arguments):
            return held
        self.broken = call
        return []

    def _is_valid(self, name: str, arguments: str) -> bool:
        try:
            msgspec.convert(whole_arguments(arguments), self._argument_types.get(name, dict))
        except msgspec.ValidationError:
            return False
        return True
