"""Decide that a rank is hung. Time is counted in ticks, so a machine that was suspended loses no rank."""

from collections import deque

from candelabra.comm.messages import Heartbeat, Step
from candelabra.errors import CandelabraError

TICK = 0.25  # seconds, as are all limits here
SILENCE = 5  # without a heartbeat from a rank that is serving
SILENCE_WHILE_STARTING = 120  # loading a library from a slow disk holds up the heartbeat's thread too
CONNECTING = 25  # for the first all-reduce, once every rank has come to it
FIRST_STEP = 600
ANY_STEP, MARGIN = 10, 20  # later steps get the one, plus the other times what their work should take


class RankFailure(CandelabraError):
    """Starting the ranks again may cure it."""

    def __init__(self, rank: int, cause: str) -> None:
        super().__init__(f"rank {rank}: {cause}")
        self.rank = rank


class Watch:
    def __init__(self, ranks: int) -> None:
        self.heartbeats = [Heartbeat("starting", 0, 0, 0) for _ in range(ranks)]
        self.silence = [0.0] * ranks
        self._connecting = self._waited = 0.0
        self._steps: deque[tuple[int, float]] = deque()  # in flight: number and work
        self._last: tuple[float, float] | None = None  # the work and the duration of the last one done

    def hear(self, rank: int, beat: Heartbeat) -> None:
        self.heartbeats[rank], self.silence[rank] = beat, 0

    def sent(self, step: Step) -> None:
        # Attention makes a token dearer, the longer its context is.
        work = sum(len(advance.tokens) * (1 + advance.start / 1024) for advance in step.advances)
        self._steps.append((step.number, work))

    def done(self) -> None:
        self._last, self._waited = (self._steps.popleft()[1], self._waited + TICK / MARGIN), 0

    def tick(self) -> None:
        """Raises if a limit has passed."""
        for rank, beat in enumerate(self.heartbeats):
            self.silence[rank] += TICK
            limit = SILENCE if beat.phase == "serving" else SILENCE_WHILE_STARTING
            if self.silence[rank] > limit:
                raise RankFailure(rank, f"no heartbeat for {limit} s: its process is stopped or frozen")

        phases = [beat.phase for beat in self.heartbeats]
        self._connecting += TICK * ("connecting" in phases and not {"starting", "checking"} & set(phases))
        if self._connecting > CONNECTING:
            raise CandelabraError(
                f"rank {phases.index('connecting')}: the first all-reduce did not return in {CONNECTING} s. "
                "Between GPUs the usual cause is peer-to-peer traffic blocked by the IOMMU or ACS: "
                "try NCCL_P2P_DISABLE=1, and NCCL_DEBUG=INFO for details"
            )

        if self._steps:
            self._waited += TICK
            number, work = self._steps[0]
            if self._waited > self._deadline(work):
                rank = min(range(len(phases)), key=lambda rank: self.heartbeats[rank].step)
                raise RankFailure(
                    rank, f"step {number} made no progress for {self._waited:.0f} s: a rank is stuck"
                )

    def _deadline(self, work: float) -> float:
        if self._last is None:
            return FIRST_STEP
        # A step's cost grows more slowly than its work, so this is no less than it should take.
        last_work, seconds = self._last
        return ANY_STEP + MARGIN * seconds * max(1, work / last_work)
