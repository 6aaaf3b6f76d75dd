"""Keeps track of the pages that one sequence holds in one page table."""

import numpy as np
from numpy.typing import NDArray

from strata_core.kv.allocator import PageAllocator
from strata_core.kv.layout import REWIND_TOKENS, TableLayout


class PageTable:
    """The host's side of a page table. A row is held whole or not at all."""

    def __init__(self, layout: TableLayout, page_bytes: int, allocator: PageAllocator) -> None:
        self._layout, self._allocator = layout, allocator
        self._page_of_column, self._offsets = layout.packing(page_bytes)
        self._pages = np.empty((layout.rows, layout.pages_per_row(page_bytes)), np.int32)
        self._is_held = np.zeros(layout.rows, bool)

    def can_resume(self, length: int) -> bool:
        """Returns whether a token at this position would find all that it attends to."""
        return bool(self._is_held[self._layout.rows_used(length, length)].all())

    def release_unused(self, first: int, stop: int, prefilled: int) -> None:
        """Keeps the rows for tokens at [first, stop), and for a later prompt that parts shortly before `prefilled`."""
        is_unused = self._is_held.copy()
        for positions in (first, stop), (prefilled - REWIND_TOKENS, prefilled):
            is_unused[self._layout.rows_used(*positions)] = False
        self._is_held[is_unused] = False
        self._allocator.release(self._pages[is_unused])

    def forget(self) -> None:
        """Holds nothing from now on, and leaves the allocator as it is."""
        self._is_held[:] = False

    def _missing(self, first: int, stop: int) -> NDArray[np.intp]:
        used = self._layout.rows_used(first, stop)
        return int(used.start) + np.flatnonzero(~self._is_held[used])

    def pages_missing(self, first: int, stop: int) -> int:
        return len(self._missing(first, stop)) * self._pages.shape[1]

    def fill(self, first: int, stop: int) -> tuple[int, NDArray[np.int64]]:
        """Takes pages for tokens at [first, stop). Returns the first new row, and the entries up to the last."""
        rows = self._missing(first, stop)
        width = self._pages.shape[1]
        self._pages[rows], self._is_held[rows] = self._allocator.take(len(rows) * width).reshape(-1, width), True
        changed = slice(rows[0], rows[-1] + 1) if len(rows) else slice(0, 0)
        addresses = self._allocator.addresses(self._pages[changed])
        return int(changed.start), addresses.take(self._page_of_column, axis=1) + self._offsets
