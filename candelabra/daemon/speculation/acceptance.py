"""Running estimates of how often each drafter is right.

A draft is worth making if its chance of being reached and accepted is above the step's `threshold`.
"""

LONG_MATCH = 32  # matches this long count as equally good
# Each estimate is a running mean, which weighs about this many of the latest observations.
MTP_MEMORY, NGRAM_MEMORY = 16, 32
RETRY_STEPS = 128  # without drafts, an MTP estimate creeps back towards 1 over about this many steps


class MtpAcceptance:
    """The chance that a draft of the MTP head is accepted, if those before it were. One for each sequence."""

    def __init__(self) -> None:
        self._rate = 0.8  # until it is measured

    def observe(self, drafted: int, accepted: int) -> None:
        for _ in range(accepted):
            self._rate += (1 - self._rate) / MTP_MEMORY
        if accepted < drafted:  # the drafts after the wrong one were never judged
            self._rate -= self._rate / MTP_MEMORY

    def choose_depth(self, most: int, threshold: float) -> int:
        """How many drafts in a row have a chance above `threshold`."""
        depth = sum(self._rate**count > threshold for count in range(1, most + 1))
        if most and not depth:
            self._rate += (1 - self._rate) / RETRY_STEPS  # the text may get easier: try again some time
        return depth

    def gain(self, count: int, threshold: float) -> float:
        """The tokens that `count` drafts are expected to give, less what plain steps make in their time."""
        return sum(self._rate**depth - threshold for depth in range(1, count + 1))


class NgramAcceptance:
    """How often a match of each length has predicted the next token. One for all requests of an owner.

    Every prediction is scored, drafted or not. Lengths are pooled by powers of two.
    """

    def __init__(self) -> None:
        # Until it is measured, guess that each doubling of the length removes 40% of the misses.
        self._rates = [1 - 0.9 * 0.6**pool for pool in range(_pool(LONG_MATCH) + 1)]

    def rate(self, length: int) -> float:
        return self._rates[_pool(length)]

    def observe(self, length: int, is_right: bool) -> None:
        pool = _pool(length)
        self._rates[pool] += (is_right - self._rates[pool]) / NGRAM_MEMORY


def _pool(length: int) -> int:
    return min(length, LONG_MATCH).bit_length()
