"""Gives sequences their slots and pages before a step needs them, and moves idle pages to RAM to make room."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from strata_core.engine.device_table import DeviceTable
from strata_core.engine.model_memory import ModelMemory
from strata_core.kv.allocator import Pages
from strata_core.kv.block import Block
from strata_core.kv.layout import rows_for
from strata_core.kv.prefix import CachedSequence, Match, PrefixCache
from strata_core.ops import PAGE_TOKENS
from strata_core.runtime.memory import NoRoomError


class Pager:
    """The owner of every block. One is idle unless it is a row of a sequence that has a slot."""

    def __init__(self, memory: ModelMemory) -> None:
        self._memory, self._supply, self._host = memory, memory.pages, memory.host_pages
        self._device, self._page_bytes = self._supply.allocator, memory.context.page_bytes
        self._layouts = list(memory.page_tables)
        self._tables = [
            DeviceTable(memory.backend.memory, layout, table, self._page_bytes)
            for layout, table in memory.page_tables.items()
        ]
        self.prefixes = PrefixCache(bool(memory.states), memory.chunk_multiple)
        self.most_idle_pages = memory.conversation_bytes // self._page_bytes
        self._is_suspect = False  # a change was interrupted, so pages may be lost or counted twice

    @contextmanager
    def _changing(self) -> Iterator[None]:
        self.recover()
        self._is_suspect = True
        yield
        self._is_suspect = False

    def recover(self) -> None:
        """After an interrupted change, empties every sequence."""
        if self._is_suspect:
            for sequence in self.prefixes.sequences:
                sequence.forget()
            self.prefixes.sequences.clear()
            self._host.allocator.release_all()
            self._supply.reset()
            self._is_suspect = False

    def empty_sequence(self) -> CachedSequence:
        return CachedSequence(self._layouts)

    def match(self, prompt: list[int], is_exact: bool) -> Match:
        self.recover()
        return self.prefixes.match(prompt, is_exact)

    def share(self, sequence: CachedSequence, match: Match) -> None:
        """Starts an empty sequence with the tokens that `match` has just found."""
        if match.source:
            with self._changing():
                self.prefixes.touch(match.source)
                self.prefixes.touch(sequence)
                sequence.share_prefix(match.source, match.reused)

    def close(self, sequence: CachedSequence) -> None:
        with self._changing():
            self.prefixes.close(sequence)

    def drop(self, *sequences: CachedSequence) -> None:
        with self._changing():
            for sequence in sequences:
                self.prefixes.drop(sequence)

    def add_checkpoint(self, sequence: CachedSequence, position: int) -> None:
        """Keeps a position of the step that has just run, if there is room. A recurrent model's must be the last."""
        with self._changing():
            if sequence.slot is not None:
                state = self._saved_state(sequence.slot) if self._memory.states else None
                if state or not self._memory.states:
                    sequence.add_checkpoint(position, state)

    def cover(self, sequence: CachedSequence, stop: int, company: Collection[CachedSequence] = ()) -> None:
        """Gets a sequence ready to grow to `stop`. Any other but its `company` may be set aside for that.

        If there is no room, its tokens all stay.
        """
        with self._changing():
            sequence.covered = 0
            self.prefixes.touch(sequence)
            for table in sequence.tables:
                table.release_unused(sequence.length, stop, sequence.prompted)
            if sequence.slot is None:
                self._take_slot(sequence, company)
                self._give_back(sequence, stop)
            if not (shortfall := self._make_room(sequence, stop, company)):
                self._fill(sequence, stop)
                sequence.covered = rows_for(stop) * PAGE_TOKENS
        if shortfall:
            raise NoRoomError(self._supply.refusal(shortfall, stop))

    def _set_aside(self, sequence: CachedSequence) -> None:
        if sequence.slot is not None and self._memory.states and sequence.length:
            sequence.state = self._saved_state(sequence.slot)
            if not sequence.state:
                self.prefixes.drop(sequence)
        sequence.slot, sequence.covered = None, 0

    def _set_another_aside(self, sequence: CachedSequence, company: Collection[CachedSequence]) -> bool:
        others = [other for other in self.prefixes.running() if other is not sequence and other not in company]
        if others:
            self._set_aside(others[0])
        return bool(others)

    def _take_slot(self, sequence: CachedSequence, company: Collection[CachedSequence]) -> None:
        if len(self.prefixes.running()) == self._memory.slots:
            self._set_another_aside(sequence, company)
        sequence.slot = min(set(range(self._memory.slots)) - {other.slot for other in self.prefixes.running()})
        if state := sequence.state:
            self._host.copy(state.allocator.addresses(state.pages), self._state_addresses(sequence.slot))
            state.release()
            sequence.state = None

    def _state_addresses(self, slot: int) -> NDArray[np.int64]:
        state = self._memory.states[slot]
        return state.address + np.arange(0, state.nbytes, self._page_bytes)

    def _saved_state(self, slot: int) -> Block | None:
        """Copies a slot's recurrent state to free pages of the device, or else of RAM."""
        sources = self._state_addresses(slot)
        for supply in self._supply, self._host:
            if supply.provide(len(sources)):
                block = Block(supply.allocator, supply.allocator.take(len(sources)))
                self._host.copy(sources, block.allocator.addresses(block.pages))
                return block
        return None

    def _in_use(self, sequence: CachedSequence, stop: int) -> set[Block]:
        """Returns the rows of the running sequences. One that `sequence` is about to copy can as well come from RAM."""
        blocks = set[Block]()
        for running in self.prefixes.running():
            for table in running.tables:
                copied = table.shared_writes(sequence.length, stop) if running is sequence else ()
                blocks.update(block for row, block in table.rows.items() if row not in copied)
        return blocks

    def _idle_on_device(self, sequence: CachedSequence, stop: int) -> list[Block]:
        """Returns the idle blocks in the order of their eviction, after dropping those beyond the cache's size."""
        while True:
            in_use = self._in_use(sequence, stop)
            idle = self._device.used + self._host.allocator.used - sum(len(block.pages) for block in in_use)
            if idle <= self.most_idle_pages or not self.prefixes.drop_one(kept_checkpoints=1):
                break
        if sum(len(block.pages) for block in in_use if block.allocator is self._device) == self._device.used:
            return []
        blocks = dict.fromkeys(block for other in self.prefixes.by_eviction() for block in other.blocks())
        return [block for block in blocks if block.allocator is self._device and block not in in_use]

    def _move_to_ram(self, blocks: list[Block]) -> bool:
        ends, ram = np.cumsum([len(block.pages) for block in blocks]), self._host.allocator
        if not self._host.provide(ends[-1]):
            return False
        targets = ram.take(ends[-1])
        self._copy(blocks, ram.addresses(targets))
        for block, pages in zip(blocks, np.split(targets, ends[:-1]), strict=True):
            block.move(ram, pages)
        return True

    def _copy(self, blocks: list[Block], targets: NDArray[np.int64]) -> None:
        self._host.copy(np.concatenate([block.allocator.addresses(block.pages) for block in blocks]), targets)

    def _give_back(self, sequence: CachedSequence, stop: int) -> None:
        """Returns the memory that the sequences before this one took. Idle pages never keep experts out."""
        idle, first_lent = self._idle_on_device(sequence, stop), self._supply.first_lent
        if first_lent < self._device.count and (lent := [block for block in idle if block.pages[-1] >= first_lent]):
            self._move_to_ram(lent)
        self._supply.trim()

    def _make_room(self, sequence: CachedSequence, stop: int, company: Collection[CachedSequence]) -> int:
        """Tries free memory, then idle pages, the experts' slots, and other sequences. Returns the shortfall."""
        while True:
            needed = sum(
                len(table.lacking(sequence.length, stop, self._device)) * on_device.pages_per_row
                for table, on_device in zip(sequence.tables, self._tables, strict=True)
            )
            if self._supply.provide(needed):
                return 0
            free, idle = self._device.free, self._idle_on_device(sequence, stop)
            if self._device.free > free:
                continue
            if idle:
                count = np.searchsorted(np.cumsum([len(block.pages) for block in idle]), needed - free) + 1
                if self._move_to_ram(idle[:count]) or self.prefixes.drop_one(kept_checkpoints=0):
                    continue
            if self._supply.borrow(needed):
                return 0
            if not self._set_another_aside(sequence, company):
                return needed - free

    def _fill(self, sequence: CachedSequence, stop: int) -> None:
        assert sequence.slot is not None
        for table, on_device in zip(sequence.tables, self._tables, strict=True):
            rows, shared = (
                table.lacking(sequence.length, stop, self._device),
                table.shared_writes(sequence.length, stop),
            )
            taken = self._device.take(len(rows) * on_device.pages_per_row).reshape(-1, on_device.pages_per_row)
            pages: dict[int, Pages] = dict(zip(rows, taken, strict=True))
            if held := [row for row in rows if row in table.rows]:
                targets = self._device.addresses(np.concatenate([pages[row] for row in held]))
                self._copy([table.rows[row] for row in held], targets)
            for row in rows:
                if row in shared:
                    table.rows.pop(row).release()
                if row in table.rows:
                    table.rows[row].move(self._device, pages[row])
                else:
                    table.rows[row] = Block(self._device, pages[row])
            on_device.update(sequence.slot, table, table.layout.rows_used(sequence.length, stop), self._device)
