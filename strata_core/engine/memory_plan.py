"""Decides where experts come from, and divides the device's memory between a prompt's work space and the cache.

It plans by allocating, and by giving back what does not suit. So a plan that has been made holds.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

from strata_core.engine.placement import Placement
from strata_core.engine.request import Request
from strata_core.experts.budget import Budget
from strata_core.experts.host_cache import HostCache
from strata_core.experts.plan import CachePlan, plan_cache
from strata_core.experts.pool import Pool
from strata_core.ops import MAX_GEMV_TOKENS, MAX_PAIRS, MAX_TOKENS
from strata_core.runtime.backend import Backend
from strata_core.runtime.memory import ALIGNMENT, NoRoomError
from strata_core.util.errors import InputError
from strata_core.util.sizes import MIB, format_size
from strata_core.weights.disk import Disk
from strata_core.weights.experts import ExpertSet

_SHORT_CHUNK = 256  # a chunk this short yields no more to the cache
_WORK_SHARE = 1 / 4  # of what it shares with an automatic cache, the most that an automatic chunk takes
_DRIVER_SHARE = 1 / 4  # of VRAM_HEADROOM_MIB, what a GPU needs beside a named cache, for kernels and graphs
_HOST_SHARE = 4 / 5  # of what can be pinned, the most that an automatic host cache takes
_FEW_TOKENS = 4  # a cache that holds the experts of fewer tokens than this seldom hits


@dataclass(frozen=True)
class MemoryPlan:
    chunk: int  # tokens of a prompt at a time
    headroom: int  # bytes of work space for them
    cache: CachePlan
    host_cache: CachePlan | None  # on the disk tier
    useful_slots: int

    def lines(self) -> list[str]:
        chunks = f"{format_size(self.headroom)} of prompt headroom (chunks of {self.chunk:,} tokens)"
        if not self.cache.pools:
            return [f"all {self.cache.experts:,} experts are read in place, with {chunks}"]
        lines = [f"{format_size(self.headroom + self.cache.nbytes)} = {chunks} + a cache of {self.cache}"]
        if self.host_cache:
            lines.append(f"experts stream from the disk through a host cache of {self.host_cache}")
        if self.cache.slots < min(self.useful_slots, self.cache.experts):
            wanted = min(self.useful_slots, self.cache.experts)
            lines.append(f"hint: a cache of under {wanted:,} experts misses often, so a larger one would be faster")
        return lines


class Planner:
    def __init__(self, backend: Backend, experts: ExpertSet, request: Request, placement: Placement) -> None:
        self._backend, self._memory, self._experts, self._request = backend, backend.memory, experts, request
        self._in_place = placement.in_place
        self._disk, self._spared = placement.disk, backend.settings.integer("VRAM_HEADROOM_MIB") * MIB
        self.pools: list[Pool] = []
        self.host_cache: HostCache | None = None

    def allocate(self, most_tokens: int, top_k: int, take_work_space: Callable[[int], None]) -> MemoryPlan:
        """Takes everything that is left to take. `take_work_space(chunk)` may be called again with a smaller one."""
        experts, request = self._experts, self._request
        if self._disk and self._cache_would_take_the_ram():
            self._take_host_cache(self._disk, passes_through=True)
        wanted = request.chunk or self._backend.settings.integer("PROMPT_CHUNK")
        chunk, least = (
            min(wanted, most_tokens, MAX_TOKENS, MAX_PAIRS // top_k),
            max(MAX_GEMV_TOKENS, request.chunk_multiple),
        )
        while True:
            chunk = max(least, chunk - chunk % request.chunk_multiple)
            try:
                with self._memory.all_or_nothing():
                    headroom, cache = self._take_all(chunk, take_work_space)
                break
            except NoRoomError:
                if chunk == least:
                    raise
                chunk //= 2
        if self._disk and not self.host_cache:
            self._take_host_cache(self._disk, passes_through=cache.is_complete)
        useful = _FEW_TOKENS * len(experts.layers) * experts.top_k
        return MemoryPlan(chunk, headroom, cache, self.host_cache.plan if self.host_cache else None, useful)

    def _take_all(self, chunk: int, take_work_space: Callable[[int], None]) -> tuple[int, CachePlan]:
        memory, budget, name = self._memory, self._request.expert_cache, self._backend.device.name
        before = memory.taken().total()
        take_work_space(chunk)
        headroom, free = memory.taken().total() - before, memory.free_bytes()
        if budget.unit != "auto":
            plan, room = self._plan(budget), max(0, free - self._backend.device.is_gpu * _DRIVER_SHARE * self._spared)
            if plan.nbytes > room:
                size = format_size(plan.nbytes)
                raise NoRoomError(f"an expert cache of {size} does not fit: {name} has room for {format_size(room)}")
            return headroom, self._take_pools(plan)
        if self._reads_in_place():
            return headroom, CachePlan((), len(self._experts.layers) * self._experts.count)
        spare = self._spare_bytes()
        crowds_the_cache = spare < self._experts.nbytes and headroom > _WORK_SHARE * (headroom + spare)
        if crowds_the_cache and chunk > _SHORT_CHUNK and self._request.chunk_may_yield:
            raise NoRoomError("the work space crowds the cache")
        try:
            return headroom, self._take_most(spare)
        except InputError as error:
            spared = f"STRATA_VRAM_HEADROOM_MIB spares {format_size(self._spared)}"
            raise NoRoomError(f"{name} has {format_size(free)} free and {spared}, so {error}") from None

    def _spare_bytes(self) -> int:
        free = self._memory.free_bytes()
        if self._backend.device.unified_memory and not self._disk:  # the system needs its share of the same RAM
            free = min(free, self._memory.pinnable)
        return max(0, free - self._spared)

    def _cache_would_take_the_ram(self) -> bool:
        """On unified memory it does, unless the driver caps the GPU's allocations well below the RAM, as a GTT does."""
        is_capped = self._memory.free_bytes() < _HOST_SHARE * self._memory.pinnable
        return self._backend.device.unified_memory and not (is_capped and self._request.host_cache.unit == "auto")

    def _reads_in_place(self) -> bool:
        """On unified memory a slot is a second copy, which pays only if the mapping is slow and most experts fit."""
        parts, nbytes = [part for layer in self._experts.layers.values() for part in layer.parts], self._experts.nbytes
        if not self._backend.device.unified_memory or self._disk:
            return False
        if not self._in_place and self._spare_bytes() >= nbytes:
            return False
        return (
            all(part.offset % ALIGNMENT == part.stride % ALIGNMENT == 0 for part in parts)
            and all(self._memory.map(part.tensor) for part in parts)
            and (self._in_place or self._spare_bytes() < nbytes / 2)
        )

    def _plan(self, budget: Budget, name: str = "expert cache") -> CachePlan:
        return plan_cache(self._experts, budget, self._backend.device.max_allocation, name)

    def _take_most(self, nbytes: int) -> CachePlan:
        """Drivers round allocations up, and other programs take memory too, so what was free may not be had."""
        while True:
            plan = self._plan(Budget("bytes", Fraction(nbytes)))
            with suppress(NoRoomError), self._memory.all_or_nothing():
                return self._take_pools(plan)
            nbytes = plan.nbytes * 15 // 16

    def _take_pools(self, plan: CachePlan) -> CachePlan:
        self.pools = [Pool(self._memory, pool, self._experts.count) for pool in plan.pools]
        return plan

    def _take_host_cache(self, disk: Disk, passes_through: bool) -> None:
        """`passes_through` says that what it held would be a second copy, so that `auto` makes it small."""
        budget, spare = self._request.host_cache, self._memory.pinnable
        if budget.unit == "auto" and passes_through:
            budget = Budget("slots", Fraction(_FEW_TOKENS * self._experts.top_k))
        elif budget.unit == "auto":
            budget = Budget("bytes", Fraction(int(_HOST_SHARE * spare)))
        plan = self._plan(budget, "host cache")
        if plan.nbytes > spare:
            size = format_size(plan.nbytes)
            raise NoRoomError(f"a host cache of {size} does not fit: the host can spare {format_size(spare)}")
        self.host_cache = HostCache(self._memory, self._experts, disk, plan)
