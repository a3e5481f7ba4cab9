"""What a reply is made of."""

import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import Literal

from msgspec import Struct, field

Kind = Literal["reasoning", "text", "call"]


class ParsedCall(Struct):
    """A tool call in a reply. Its arguments are the text of the pieces that refer to it."""

    index: int
    name: str
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    whole: bool = False  # its markup is complete; set by the parser, before any piece of a later block


class Piece(Struct, frozen=True):
    """A stretch of reasoning, text or a call. A call's first piece is empty, and the rest hold its JSON."""

    kind: Kind
    text: str
    call: ParsedCall | None = None

    @property
    def block(self) -> tuple[Kind, int | None]:
        """Neighbouring pieces with the same value belong to one block."""
        return self.kind, self.call.index if self.call else None


def blocks(pieces: Iterable[Piece]) -> list[Piece]:
    """The same reply in the fewest pieces."""
    runs = (list(run) for _, run in groupby(pieces, lambda piece: piece.block))
    return [Piece(run[0].kind, "".join(piece.text for piece in run), run[0].call) for run in runs]
