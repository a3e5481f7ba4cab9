"""What every call syntax provides, and where its parser puts the calls."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from candelabra.api.grammar.lark import Lark
from candelabra.api.http.transport import Json
from candelabra.api.reply.parsing.pieces import ParsedCall, Piece
from candelabra.api.reply.parsing.reader import Parsing, Reader


class CallSink:
    """Collects the calls that a syntax reads, as pieces of the reply."""

    def __init__(
        self,
        reader: Reader,
        pieces: list[Piece],
        calls: list[ParsedCall],
        schemas: dict[str, Json],
        enforced: Collection[str] = (),
        *,
        offered_only: bool,
    ) -> None:
        self._reader, self._claimed = reader, reader.mark()
        self.pieces, self.calls, self.schemas, self.enforced = pieces, calls, schemas, enforced
        # False where the markup is unmistakable: a call to an unknown tool then goes out, for the client to
        # tell the model so.
        self.offered_only = offered_only

    def begin(self, name: str) -> bool:
        """Start a call, unless this name cannot be one."""
        if not name or (self.offered_only and name not in self.schemas):
            return False
        self.calls.append(ParsedCall(len(self.calls), name))
        self.add("")
        return True

    def add(self, arguments: str) -> None:
        self.pieces.append(Piece("call", arguments, self.calls[-1]))

    def end(self, whole: bool) -> None:
        self.calls[-1].whole = whole
        self._claimed = self._reader.mark()

    def unclaimed(self) -> str:
        """What was read after the last call."""
        return self._reader.since(self._claimed)


class CallSyntax(ABC):
    """One way to write tool calls. It reads them from a reply, writes past ones, and has their grammar."""

    openers: tuple[str, ...]  # the tags that announce a call; the first is the one that we write
    bare: tuple[str, ...] = ()  # how a call may begin without an opener, if it is the whole answer
    inner_tags: tuple[str, ...] = ()  # further markup that a tokenizer may call special
    announced = True  # whether the model is trained to write an opener

    @abstractmethod
    def read(self, reader: Reader, sink: CallSink) -> Parsing[bool]:
        """Read calls from an opener or a bare start. False if `sink.unclaimed()` turned out to be text."""

    @abstractmethod
    def write(self, calls: list[Json]) -> str:
        """Calls of the history as the model would write them, for a template that leaves them out."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: dict[str, Json | None], parallel: bool) -> str:
        """What follows the first opener. A tool without a schema takes any arguments."""

    def unenforced_keyword(self, parameters: Json) -> str | None:
        """A keyword of the schema that `grammar` would ignore, although llguidance enforces it in JSON."""
        return None

    def call_id(self, given: str) -> str:
        """An id of the history, in a form that the template accepts."""
        return given
