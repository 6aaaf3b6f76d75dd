"""Finds memory for the KV cache's pages as the context grows, and gives it back."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from strata_core.engine.context_plan import ContextPlan
from strata_core.experts.cache import ExpertCache
from strata_core.experts.pool import Pool
from strata_core.kv.allocator import PageAllocator
from strata_core.ops.tensor import Tensor
from strata_core.runtime.backend import Backend
from strata_core.runtime.memory import NoRoomError
from strata_core.util.sizes import MIB, format_size, round_up

_BLOCK_BYTES = 32 * MIB  # a multiple of what drivers round up to, and enough that decoding seldom allocates


class _Block(NamedTuple):
    """The allocator's pages from `first` on, which lie in an allocation of their own or in a pool's `slot`."""

    first: int
    source: Tensor | Pool
    slot: int = -1


class PageSupply:
    """Fills an allocator: from free memory as far as the plan goes, and then from the expert cache's coldest slots."""

    def __init__(self, backend: Backend, plan: ContextPlan, experts: ExpertCache | None, pools: Sequence[Pool]) -> None:
        self._memory, self._plan, self._experts = backend.memory, plan, experts
        self._max_allocation = backend.device.max_allocation
        self._lendable = {pool: slots for pool, slots in zip(pools, plan.lendable, strict=True) if slots}
        self.allocator = PageAllocator()
        self._blocks: list[_Block] = []
        self._allocate(plan.first_pages, f"keys and values for {plan.first_tokens:,} tokens")
        self._blocks.clear()  # those are never given back

    def _lent_pages(self) -> int:
        return sum(pool.lent * pool.plan.slot_pages(self._plan.page_bytes) for pool in self._lendable)

    def _allocate(self, pages: int, purpose: str) -> None:
        size = self._plan.page_bytes
        while count := min(pages, max(1, self._max_allocation // size)):
            block = self._memory.allocate(count * size, purpose)
            self._blocks.append(_Block(self.allocator.count, block))
            self.allocator.add(block.address + size * np.arange(count))
            pages -= count

    def borrow(self, pages: int) -> bool:
        """Borrows slots until this many pages are free, or returns False. Every pool lends the same share."""
        size = self._plan.page_bytes
        total = sum(slots * pool.plan.slot_pages(size) for pool, slots in self._lendable.items())
        if not self._experts or (wanted := self._lent_pages() + pages - self.allocator.free) > total:
            return False
        for pool, lendable in self._lendable.items():
            if (count := -(-wanted * lendable // total) - pool.lent) > 0:
                slots = self._experts.lend(pool, count)
                addresses = pool.page_addresses(slots, size)  # [slots, pages]
                first, each = self.allocator.count, addresses.shape[1]
                self._blocks += [_Block(first + i * each, pool, slot) for i, slot in enumerate(slots.tolist())]
                self.allocator.add(addresses.ravel())
        return True

    def provide(self, pages: int) -> bool:
        """Returns whether the allocator has this many free pages, after adding what free memory allows."""
        allocator, size = self.allocator, self._plan.page_bytes
        if pages > allocator.free:
            rounded = round_up((pages - allocator.free) * size, _BLOCK_BYTES) // size
            own_left = self._plan.own_pages - (allocator.count - self._lent_pages())
            with suppress(NoRoomError):  # another program may have taken the memory
                self._allocate(min(rounded, own_left), "further keys and values")
        return pages <= allocator.free

    def refusal(self, pages: int, tokens: int) -> str:
        """Returns the message for a context of `tokens` that lacks this many pages."""
        return (
            f"no room for {format_size(pages * self._plan.page_bytes)} more of KV cache, for {tokens:,} tokens: "
            "memory that was free when the model was loaded has been taken"
        )

    @property
    def first_lent(self) -> int:
        """The first page that lies in an expert's slot, or else the number of pages."""
        return next((block.first for block in self._blocks if isinstance(block.source, Pool)), self.allocator.count)

    def trim(self) -> None:
        """Gives back the blocks past the last page in use."""
        extent, idle = self.allocator.extent, list[_Block]()
        while self._blocks and self._blocks[-1].first >= extent:
            idle.append(self._blocks.pop())
        if idle:
            self.allocator.remove_from(idle[-1].first)
        self._free(idle)
        for pool in self._lendable:
            if self._experts and (slots := [block.slot for block in idle if block.source is pool]):
                self._experts.take_back(pool, np.array(slots))

    def _free(self, blocks: list[_Block]) -> None:
        for block in blocks:
            if isinstance(block.source, Tensor):
                self._memory.free(block.source)

    def reset(self) -> None:
        """Frees every page and gives back all that it can, however far an interrupted call had got."""
        self.allocator.release_all()
        self.allocator.remove_from(self._plan.first_pages)
        blocks, self._blocks = self._blocks, []
        self._free(blocks)
        for pool in self._lendable:
            if self._experts and pool.lent:
                self._experts.take_back(pool, np.flatnonzero(pool.is_lent))
