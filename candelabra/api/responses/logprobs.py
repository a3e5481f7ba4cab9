"""The logprobs of a response, which has a place for them only beside its text."""

from itertools import dropwhile

from candelabra.api.generation import Delta, Token, reply_token_bytes
from candelabra.api.http import limits
from candelabra.api.http.transport import Json
from candelabra.api.jobs import Job
from candelabra.api.openai.chat import token_score
from candelabra.api.reply.parsing.pieces import Piece


class TextLogprobs:
    """Gives each piece of text the tokens that have come since the piece before it."""

    def __init__(self, job: Job) -> None:
        self._tokenizer, self._alternatives = job.tokenizer, job.options.logprobs
        self._waiting: list[Token] = []
        self._count = 0
        self.block: list[Json] = []  # those of the open block

    def add(self, delta: Delta) -> None:
        if self._alternatives is not None:
            self._waiting += delta.tokens[delta.reasoning_tokens :]
            self._count += len(delta.tokens)
            # Even a stream holds them all, because its last event repeats the whole response.
            limits.REPLY.check(self._count * reply_token_bytes(self._alternatives))

    def open_block(self, piece: Piece) -> None:
        def is_gap(token: Token) -> bool:  # such as the newlines after the reasoning, which are in no block
            spelled = self._tokenizer.piece(token.id)
            return spelled.isspace() and not piece.text.encode().startswith(spelled)

        self.block, self._waiting = [], list(dropwhile(is_gap, self._waiting))

    def take(self, piece: Piece) -> list[Json]:
        tokens, self._waiting = self._waiting, []
        scores = [token_score(self._tokenizer, token) for token in tokens if piece.kind == "text"]
        self.block += scores
        return scores
