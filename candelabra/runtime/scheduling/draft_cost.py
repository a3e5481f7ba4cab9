"""What a draft costs, as measured on the ranks: how likely it must be accepted for it to pay."""

from dataclasses import dataclass

from candelabra.comm.messages import StepResult

PLAIN_EVERY = 200  # steps between two measurements of a step without drafts


@dataclass
class Costs:
    """Of decode steps with one number of sequences. All are running means."""

    plain: float = 0  # seconds for a step without drafts
    per_draft: float = 0.25  # what a draft adds, as a share of a plain token's cost
    speed_up: float = 1
    since_plain: int = 0

    def observe(self, sequences: int, result: StepResult) -> None:
        drafted = sum(result.drafted)
        if not drafted:
            # A step can be delayed by any amount, so a slow one is believed less than a quick one.
            seconds = min(result.seconds, 1.2 * self.plain or result.seconds)
            self.plain = (
                seconds if seconds < 0.8 * self.plain or not self.plain else _mean(self.plain, seconds)
            )
            self.per_draft *= 0.999  # so that a price which stops all drafts is measured again
            self.speed_up, self.since_plain = _mean(self.speed_up, 1), 0
        elif self.plain:
            cost = result.seconds / self.plain
            self.per_draft = _mean(self.per_draft, min(max((cost - 1) * sequences / drafted, 0), 1.5))
            self.speed_up = _mean(self.speed_up, (1 + sum(result.accepted) / sequences) / cost)
            self.since_plain += 1


class Prices:
    def __init__(self) -> None:
        self._costs: dict[int, Costs] = {}

    def observe(self, result: StepResult) -> None:
        if result.seconds:
            self._of(len(result.accepted)).observe(len(result.accepted), result)

    def quote(self, sequences: int) -> float:
        """A draft pays if its chance of becoming a token exceeds the tokens that its time would make."""
        costs = self._of(sequences)
        if not costs.plain or costs.since_plain >= PLAIN_EVERY:
            return 1
        return costs.per_draft * max(1, costs.speed_up)

    def _of(self, sequences: int) -> Costs:
        if sequences not in self._costs:  # the more sequences, the less arithmetic there is to spare
            self._costs[sequences] = Costs(per_draft=min(0.9, 0.25 * sequences**0.5))
        return self._costs[sequences]


def _mean(mean: float, value: float) -> float:
    return mean + (value - mean) / 8
