"""One of two CPU ranks that serve the same requests. The kernels allow a process only one."""

from unittest.mock import patch

from candelabra.comm.gloo import Gloo
from candelabra.comm.shared_memory import SharedMemory
from candelabra.daemon.step import sampler
from candelabra.ops.cpu.backend import CpuOps
from candelabra.ops.cpu.library import usable_isas
from testkit.server.local_rank import Local, load_model


class Counting:
    """Collectives that note the bytes of one row in each all-gather that runs."""

    def __init__(self, group, ops):
        self.rank, self.size, self.all_reduce = group.rank, group.size, group.all_reduce
        self.row_bytes, self._group, self._ops = set(), group, ops

    def all_gather(self, x):  # [ranks, rows, ...]
        self._ops.call_python(lambda: self.row_bytes.add(x[:, 0].nbytes))
        self._group.all_gather(x)


def serve_as_rank(rank, folder, place, requests, transport="gloo", drafts=0, whole_logits=False):
    """The outputs, and the bytes that were gathered for a row. `whole_logits` turns candidates off."""
    ops = CpuOps(1, usable_isas()[0])
    if transport == "gloo":
        group = Counting(Gloo(place, rank, 2, ops.call_python), ops)
    else:
        group = Counting(SharedMemory(ops, place, rank, 2, crowded=True), ops)
    suffice = (lambda sampling: False) if whole_logits else sampler.candidates_suffice
    with patch.object(sampler, "candidates_suffice", suffice):
        local = Local(load_model(folder, ops, drafts, group=group), folder, drafts=drafts, lookups=drafts)
        return local.serve(*requests), group.row_bytes
