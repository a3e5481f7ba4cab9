"""The tables on the device that say where each row's cache is: one for each cache group."""

import torch

from candelabra.comm.messages import Step
from candelabra.ops.interface import Ops


class CacheTables:
    """They outlive a step, so the scheduler sends only what changes. At first all rows point to NULL."""

    def __init__(self, ops: Ops, rows: int, pages_per_row: int, windows: tuple[int, ...]) -> None:
        self._ops = ops
        self.page_table = ops.empty([rows, pages_per_row], torch.int32).zero_()  # of the group that keeps all
        self.window_tables = {
            window: ops.empty([rows, pages_per_row], torch.int32).zero_() for window in windows
        }
        self.slots = ops.empty([rows], torch.int32).zero_()

    def update(self, step: Step) -> None:
        for admit in step.admits:
            self.slots[admit.row].fill_(admit.slot)
        for advance in step.advances:
            if advance.pages:
                self._write(self.page_table, advance.row, advance.first_page, advance.pages)
            for edit in advance.window_pages:
                self._write(self.window_tables[edit.window], advance.row, edit.first_page, edit.pages)

    def give_one_page(self, row: int, slot: int, page: int) -> None:
        """For a short sequence that the scheduler does not know of."""
        self.slots[row].fill_(slot)
        for table in self.page_table, *self.window_tables.values():
            table[row, 0].fill_(page)

    def _write(self, table: torch.Tensor, row: int, first: int, pages: list[int]) -> None:
        self._ops.write(table[row, first : first + len(pages)], torch.tensor(pages, dtype=torch.int32))
