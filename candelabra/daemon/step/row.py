"""What a rank remembers of one running sequence. It is the same on every rank."""

from candelabra.comm.messages import Admit
from candelabra.daemon.speculation.ngram import Lookup
from candelabra.daemon.step.grammar_mask import Guide, Guides, Mask
from candelabra.daemon.step.mrope import Shifts
from candelabra.errors import RequestError

HOPEFUL = 0.8  # the acceptance expected of the MTP head until it is measured


class Row:
    def __init__(self, admit: Admit, guides: Guides | None, lookup: Lookup) -> None:
        self.index, self.slot = admit.row, admit.slot
        self.alternatives, self.stop_tokens = admit.sampling.logprobs, admit.stop_tokens
        self.position = 0  # of the next token to feed
        self.last: int | None = None  # that token, once the host has seen it
        self.folds = 0  # accepted drafts that the recurrent state still lacks
        self.lookup, self.shifts = lookup, Shifts(admit.images)
        self.predicted = 0  # drafts of the MTP head that wait on the device
        self.acceptance = HOPEFUL  # of those
        self.error = ""
        self.guide: Guide | None = None
        if constraint := admit.sampling.constraint:
            assert guides
            try:
                self.guide = Guide(guides, constraint, admit.prompt, admit.reply)
            except RequestError as error:
                self.error = str(error)

    def take(self, tokens: list[int]) -> None:
        """What one step sampled: the accepted drafts, and one token more."""
        self.folds, self.last = len(tokens) - 1, max(tokens[-1], 0)
        self.position += self.folds
        for token in tokens:
            if token >= 0:
                self.lookup.take(token)
                if self.guide:
                    self.guide.take(token)

    def drafts(self, most: int, price: float) -> list[int]:
        """From the drafter that has more to offer. Those of the MTP head are named as in `Batch.tokens`."""
        found, depths = self.lookup.drafts(most, price), range(1, 1 + min(most, self.predicted))
        if self.lookup.expected(len(found)) - price * len(found) > sum(
            self.acceptance**d - price for d in depths
        ):
            return found
        return [-1 - depth for depth in depths]

    def masks(self, drafts: list[int]) -> list[Mask | None]:
        try:
            if self.guide:
                return self.guide.masks(drafts)
        except RequestError as error:
            self.guide, self.error = None, str(error)
        return [None] * (1 + len(drafts))

    def score(self, drafted: int, accepted: int) -> None:
        for right in [True] * accepted + [False] * (accepted < drafted):
            self.acceptance += (right - self.acceptance) / 16

    def depth(self, most: int, price: float) -> int:
        """How many drafts of the MTP head have a chance above `price` of being reached and accepted."""
        depth = sum(self.acceptance**count > price for count in range(1, most + 1))
        if most and not depth:
            self.acceptance += (1 - self.acceptance) / 128  # the text may get easier: try again some time
        return depth
