"""What a draft costs, as measured on the ranks, and so how likely it must be accepted for it to pay."""

from dataclasses import dataclass

from candelabra.comm.messages import StepResult

PLAIN_EVERY = 200  # steps between two measurements of a plain step, which is one without drafts


@dataclass
class DecodeTimes:
    """Running means over the decode steps that have one number of sequences."""

    cost_per_draft: float  # the time that a draft adds, as a share of a token's time in a plain step
    plain_seconds: float = 0  # 0 until it is measured
    speed_up: float = 1  # tokens a second, over those of plain steps
    steps_since_plain: int = 0

    def observe(self, result: StepResult) -> None:
        sequences, drafted = len(result.accepted), sum(result.drafted)
        if not drafted:
            self._observe_plain(result.seconds)
        elif self.plain_seconds:
            slow_down = result.seconds / self.plain_seconds
            cost = (slow_down - 1) * sequences / drafted
            self.cost_per_draft = _running_mean(self.cost_per_draft, min(max(cost, 0), 1.5))
            self.speed_up = _running_mean(self.speed_up, (1 + sum(result.accepted) / sequences) / slow_down)
            self.steps_since_plain += 1

    def _observe_plain(self, seconds: float) -> None:
        # A step can be delayed by any amount, so a quick one is believed at once and a slow one only in part.
        if not self.plain_seconds or seconds < 0.8 * self.plain_seconds:
            self.plain_seconds = seconds
        else:
            self.plain_seconds = _running_mean(self.plain_seconds, min(seconds, 1.2 * self.plain_seconds))
        self.cost_per_draft *= 0.999  # so that a cost which stops all drafts is measured again some time
        self.speed_up = _running_mean(self.speed_up, 1)
        self.steps_since_plain = 0


class DraftCostModel:
    """Learns from the times of decode steps when speculation pays."""

    def __init__(self) -> None:
        self._times: dict[int, DecodeTimes] = {}  # by the number of sequences

    def observe(self, result: StepResult) -> None:
        if result.seconds:
            self._times_of(len(result.accepted)).observe(result)

    def threshold(self, sequences: int) -> float:
        """A draft pays if its chance of becoming a token exceeds the tokens that its time would make."""
        times = self._times_of(sequences)
        if not times.plain_seconds or times.steps_since_plain >= PLAIN_EVERY:
            return 1  # no draft is that likely, so a plain step is measured
        return times.cost_per_draft * max(1, times.speed_up)

    def _times_of(self, sequences: int) -> DecodeTimes:
        if sequences not in self._times:  # a first guess: the more sequences, the less arithmetic to spare
            self._times[sequences] = DecodeTimes(cost_per_draft=min(0.9, 0.25 * sequences**0.5))
        return self._times[sequences]


def _running_mean(mean: float, value: float) -> float:
    return mean + (value - mean) / 8
