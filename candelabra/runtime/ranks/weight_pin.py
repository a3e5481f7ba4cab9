"""Hold every start of the ranks to the weights of the first, so that no reply goes on from another model."""

from candelabra.comm.messages import Fingerprint
from candelabra.errors import CandelabraError


class WeightPin:
    """Hashing all the weights would take longer than loading them, so two cheap signs stand in for it.

    A sample of the bytes must be the same everywhere. It can miss a small edit, which the files' times then
    show. Those are compared only on one machine, because each node of a cluster may have its own copy.
    """

    def __init__(self) -> None:
        self._sample: str | None = None
        self._times: dict[tuple[int, str], str] = {}  # by rank and host

    def check(self, ranks: list[Fingerprint]) -> None:
        first_start = self._sample is None
        self._sample = self._sample or ranks[0].sample
        for rank, found in enumerate(ranks):
            times = self._times.setdefault((rank, found.host), found.times)
            if (found.sample, found.times) == (self._sample, times):
                continue
            if first_start:
                raise CandelabraError(
                    f"rank {rank} on {found.host} has other weights than rank 0 on {ranks[0].host}: "
                    "every machine needs the same files"
                )
            raise CandelabraError(
                f"rank {rank}: the weight files on {found.host} have changed since the server started, and "
                "no reply may go on from another model. Start the server again to serve the new ones"
            )
