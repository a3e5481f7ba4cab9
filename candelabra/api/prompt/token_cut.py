"""vLLM's `truncate_prompt_tokens`: keep so many of a prompt's tokens, whatever they spell."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Literal

from msgspec import Struct

from candelabra.errors import RequestError

Side = Literal["left", "right"]
PARAM = "truncate_prompt_tokens"


class TokenCut(Struct, frozen=True):
    keep: int  # -1 for as many as leave room for the reply
    side: Side = "left"  # where tokens are taken away

    def within(self, window: int, max_tokens: int | None) -> "TokenCut":
        """The same, with a number in place of -1."""
        keep = window - (max_tokens or 1) if self.keep == -1 else self.keep
        if keep < 1:
            room = f", as the reply may fill the context of {window} tokens" if self.keep == -1 else ""
            raise RequestError(f"`{PARAM}` leaves no token of the prompt{room}", PARAM)
        return TokenCut(keep, self.side)

    def kept(self, length: int) -> range:
        """The places of the tokens that stay."""
        return range(length)[-self.keep :] if self.side == "left" else range(length)[: self.keep]

    def apply(self, tokens: list[int], added: Sequence[int] = ()) -> list[int]:
        """`added` is 1 for each token that the tokenizer put around the text, such as a BOS. Those stay."""
        before, after = (len(list(takewhile(bool, flags))) for flags in (added, reversed(added)))
        if before + after >= min(self.keep, len(tokens)):
            before = after = 0
        end = len(tokens) - after
        kept = TokenCut(self.keep - before - after, self.side).kept(end - before)
        return tokens[:before] + tokens[before + kept.start : before + kept.stop] + tokens[end:]
