"""Keeps a sequence's page tables on the device in step with its length."""

from collections.abc import Mapping

from strata_core.engine.page_supply import PageSupply
from strata_core.kv.layout import TableLayout, rows_for
from strata_core.kv.page_table import PageTable
from strata_core.ops import PAGE_TOKENS
from strata_core.ops.tensor import Tensor
from strata_core.runtime.memory import Memory, NoRoomError


class Pager:
    """Takes pages before a step needs them. A table's address never changes, so recorded graphs stay valid."""

    def __init__(
        self, memory: Memory, supply: PageSupply, tables: Mapping[TableLayout, Tensor], page_bytes: int
    ) -> None:
        self._memory, self._supply = memory, supply
        self._tables = {PageTable(layout, page_bytes, supply.allocator): table for layout, table in tables.items()}
        self._is_suspect = False  # `cover` was interrupted, so pages may be lost or missing from the device's tables
        self.covered = 0  # a step that ends by this position need not call `cover`

    def can_resume(self, length: int) -> bool:
        """Returns whether the sequence can be cut back to this length. A sliding window may have moved past it."""
        return not self._is_suspect and all(table.can_resume(length) for table in self._tables)

    def rewind(self) -> None:
        """Notes that the sequence has been cut back. Its next step gives back the pages that it has no use for."""
        self.covered = 0

    def cover(self, length: int, stop: int, prefilled: int) -> None:
        """Takes the pages for a sequence to grow from `length` to `stop`. If there is no room, its tokens all stay.

        A later prompt may reuse up to `prefilled` of them.
        """
        was_rewound, self.covered = not self.covered, 0
        if self._is_suspect:
            for table in self._tables:
                table.forget()
            self._supply.reset()
        self._is_suspect = True
        for table in self._tables:
            table.release_unused(length, stop, prefilled)
        try:
            self._supply.provide(sum(table.pages_missing(length, stop) for table in self._tables), stop)
        except NoRoomError:
            self._is_suspect = False
            raise
        for table, on_device in self._tables.items():
            row, addresses = table.fill(length, stop)
            self._memory.upload(on_device[row:], addresses)
        if was_rewound:
            self._supply.trim()
        self._is_suspect, self.covered = False, rows_for(stop) * PAGE_TOKENS
