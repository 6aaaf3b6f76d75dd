"""Keeps track of the pages that one sequence holds in one page table."""

from strata_core.kv.allocator import PageAllocator
from strata_core.kv.block import Block
from strata_core.kv.layout import REWIND_TOKENS, TableLayout


class PageTable:
    """The host's side of a page table. A row is held whole or not at all. A shared one is copied on write."""

    def __init__(self, layout: TableLayout) -> None:
        self.layout = layout
        self.rows: dict[int, Block] = {}

    def can_resume(self, length: int) -> bool:
        """Returns whether a token at this position would find all that it attends to."""
        return all(row in self.rows for row in self.layout.rows_used(length, length))

    def share(self, source: "PageTable", rows: range) -> None:
        """Adds those of these rows that only the source has."""
        self.rows |= {row: source.rows[row].share() for row in rows if row in source.rows and row not in self.rows}

    def release_unused(self, first: int, stop: int, prompted: int) -> None:
        """Keeps the rows for tokens at [first, stop), and for a later prompt that parts shortly before `prompted`."""
        used, kept = self.layout.rows_used(first, stop), self.layout.rows_used(prompted - REWIND_TOKENS, prompted)
        for row in [row for row in self.rows if row not in used and row not in kept]:
            self.rows.pop(row).release()

    def shared_writes(self, first: int, stop: int) -> list[int]:
        """Returns the rows that tokens at [first, stop) would write, and that others also hold."""
        return [row for row in self.layout.rows_written(first, stop) if row in self.rows and self.rows[row].users > 1]

    def lacking(self, first: int, stop: int, device: PageAllocator) -> list[int]:
        """Returns the rows for which tokens at [first, stop) need pages: new ones, those in RAM, and copies."""
        rows, shared = self.rows, self.shared_writes(first, stop)
        used = self.layout.rows_used(first, stop)
        return [row for row in used if row not in rows or rows[row].allocator is not device or row in shared]
