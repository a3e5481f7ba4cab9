"""Where a reader puts the calls that it finds."""

from collections.abc import Mapping

from candelabra.api.http.transport import Json
from candelabra.api.reply.calls.arguments import Arguments
from candelabra.api.reply.parsing.pieces import ParsedCall, Piece
from candelabra.api.reply.parsing.reader import Reader

NAMESPACE = "functions."  # models that have seen OpenAI's prompts put it before a tool's name


class CallSink:
    """Collects the calls that a syntax reads, as pieces of the reply."""

    def __init__(
        self,
        reader: Reader,
        pieces: list[Piece],
        calls: list[ParsedCall],
        schemas: dict[str, Json],
        enforced: Mapping[str, Json] = {},
        *,
        offered_only: bool,
    ) -> None:
        self._reader, self._claimed = reader, reader.mark()
        self.pieces, self.calls, self.schemas, self.enforced = pieces, calls, schemas, enforced
        # False where the markup is unmistakable: a call to an unknown tool then goes out, for the client to
        # tell the model so.
        self.offered_only = offered_only

    def offered(self, name: str) -> str | None:
        """The name of the tool that the model means, if the request has it."""
        return next((each for each in (name, name.removeprefix(NAMESPACE)) if each in self.schemas), None)

    def begin(self, name: str) -> Arguments | None:
        """Start a call, unless this name cannot be one."""
        offered = self.offered(name)
        if not name or (self.offered_only and not offered):
            return None
        call = ParsedCall(len(self.calls), offered or name)
        self.calls.append(call)
        self.pieces.append(Piece("call", "", call))
        schema = self.enforced.get(call.name, self.schemas.get(call.name, {}))
        return Arguments(
            lambda text: self.pieces.append(Piece("call", text, call)), schema, call.name in self.enforced
        )

    def end(self, arguments: Arguments, whole: bool) -> None:
        """The JSON of a call that is not whole stays open, so that no client runs half a call."""
        if whole:
            arguments.close()
        self.calls[-1].whole = whole
        self.claim()

    def claim(self) -> None:
        """All that has been read belongs to calls."""
        self._claimed = self._reader.mark()

    def unclaimed(self) -> str:
        """What was read after the last call."""
        return self._reader.since(self._claimed)
