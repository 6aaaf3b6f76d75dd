"""Divides the device's free memory between the arena, whose size goes with the prefill chunk, and the expert cache.

It plans by allocating, and by giving back what does not suit. So a plan that has been made holds.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

from strata_core.engine.placement import Placement
from strata_core.engine.request import MIN_CHUNK, Request
from strata_core.experts.budget import Budget
from strata_core.experts.host_cache import HostCache
from strata_core.experts.plan import CachePlan, plan_cache
from strata_core.experts.pool import Pool
from strata_core.ops import MAX_PAIRS, MAX_TOKENS
from strata_core.ops.tensor import Tensor
from strata_core.runtime.backend import Backend
from strata_core.runtime.memory import ALIGNMENT, NoRoomError
from strata_core.util.errors import InputError
from strata_core.util.sizes import MIB, format_size
from strata_core.weights.experts import ExpertSet

_SHORT_CHUNK = 256  # a chunk this short yields no more to the cache
_WORK_SHARE = 1 / 4  # of what it shares with an automatic cache, the most that an automatic chunk takes
_DRIVER_SHARE = 1 / 4  # of VRAM_HEADROOM_MIB, what a GPU needs beside a named cache, for kernels and graphs
_HOST_SHARE = 4 / 5  # of the RAM that can be spared, the most that an automatic host cache takes
_FEW_TOKENS = 4  # a cache that holds the experts of fewer tokens than this seldom hits


@dataclass(frozen=True)
class MemoryPlan:
    chunk: int  # tokens of a prefill at a time
    headroom: int  # bytes of work space for them
    cache: CachePlan
    host_cache: CachePlan | None = None  # on the disk tier
    useful_slots: int = 0

    def lines(self) -> list[str]:
        chunks = f"{format_size(self.headroom)} of prompt headroom (chunks of {self.chunk:,} tokens)"
        if not self.cache.experts:
            return [f"a dense model, with {chunks}"]
        if not self.cache.pools:
            return [f"all {self.cache.experts:,} experts are read in place, with {chunks}"]
        lines = [f"{format_size(self.headroom + self.cache.nbytes)} = {chunks} + a cache of {self.cache}"]
        if self.host_cache:
            lines.append(f"experts stream from the disk through a host cache of {self.host_cache}")
        if self.cache.slots < min(self.useful_slots, self.cache.experts):
            wanted = min(self.useful_slots, self.cache.experts)
            lines.append(f"hint: a cache of under {wanted:,} experts misses often, so a larger one would be faster")
        return lines

    def announce(self, backend: Backend) -> None:
        first, *others = self.lines()
        for line in f"{backend.plugin.name} on {backend.device.name}: {first}", *others:
            logging.getLogger("strata").info(line)


def chunk_sizes(backend: Backend, request: Request, max_tokens: int, top_k: int, multiple: int = 1) -> list[int]:
    """Returns the prefill chunks to try, from the one that is wanted down to the least, each about half the last."""
    chunk = min(request.chunk or backend.settings.integer("PROMPT_CHUNK"), max_tokens, MAX_TOKENS, MAX_PAIRS // top_k)
    least, sizes = max(MIN_CHUNK, multiple), list[int]()
    while least not in sizes:
        sizes.append(max(least, chunk - chunk % multiple))
        chunk = sizes[-1] // 2
    return sizes


def plan_memory(
    backend: Backend,
    experts: ExpertSet | None,
    request: Request,
    placement: Placement,
    chunks: Sequence[int],
    work_space: Callable[[int], Sequence[Tensor]],
) -> tuple[MemoryPlan, list[Pool], HostCache | None]:
    """Allocates the `work_space` of the first chunk that fits, and the caches with what is left."""
    memory, planner = backend.memory, experts and _CachePlanner(backend, experts, request, placement)
    host_cache = planner.host_cache(passes_through=True) if planner and planner.would_take_the_ram() else None
    for chunk in chunks:
        try:
            with memory.all_or_nothing():
                headroom = memory.bind(work_space(chunk), "work space").nbytes
                pools = planner.pools(chunk, headroom) if planner else []
            break
        except NoRoomError:
            if chunk == chunks[-1]:
                raise
    if not (planner and experts):
        return MemoryPlan(chunk, headroom, CachePlan((), 0)), [], None
    cache = CachePlan(tuple(pool.plan for pool in pools), len(experts.layers) * experts.count)
    host_cache = host_cache or planner.host_cache(passes_through=cache.is_complete)
    useful = _FEW_TOKENS * len(experts.layers) * experts.top_k
    return MemoryPlan(chunk, headroom, cache, host_cache.plan if host_cache else None, useful), pools, host_cache


class _CachePlanner:
    """Sizes and allocates the expert cache and the host cache."""

    def __init__(self, backend: Backend, experts: ExpertSet, request: Request, placement: Placement) -> None:
        self._device, self._memory, self._experts, self._request = backend.device, backend.memory, experts, request
        self._disk, self._in_place = placement.disk, placement.in_place
        self._spared = backend.settings.integer("VRAM_HEADROOM_MIB") * MIB

    def pools(self, chunk: int, headroom: int) -> list[Pool]:
        """Allocates the expert cache beside the work space for `chunk`, or says that a shorter chunk is needed."""
        budget, name, free = self._request.expert_cache, self._device.name, self._memory.free_bytes()
        if budget.unit != "auto":
            plan, room = self._plan(budget), max(0, free - self._device.is_gpu * _DRIVER_SHARE * self._spared)
            if plan.nbytes > room:
                size = format_size(plan.nbytes)
                raise NoRoomError(f"an expert cache of {size} does not fit: {name} has room for {format_size(room)}")
            return self._allocate(plan)
        if self._reads_in_place():
            return []
        spare = self._spare_bytes()
        crowds_the_cache = spare < self._experts.nbytes and headroom > _WORK_SHARE * (headroom + spare)
        if crowds_the_cache and chunk > _SHORT_CHUNK and self._request.chunk_may_yield:
            raise NoRoomError("the work space crowds the cache")
        try:
            return self._allocate_most(spare)
        except InputError as error:
            spared = f"STRATA_VRAM_HEADROOM_MIB spares {format_size(self._spared)}"
            raise NoRoomError(f"{name} has {format_size(free)} free and {spared}, so {error}") from None

    def _spare_bytes(self) -> int:
        free = self._memory.free_bytes()
        if self._device.unified_memory and not self._disk:  # the system needs its share of the same RAM
            free = min(free, self._memory.pinnable)
        return max(0, free - self._spared)

    def would_take_the_ram(self) -> bool:
        """Returns whether the expert cache would: on unified memory, unless a cap such as the GTT is far lower."""
        is_capped = self._memory.free_bytes() < _HOST_SHARE * self._memory.pinnable
        return self._device.unified_memory and not (is_capped and self._request.host_cache.unit == "auto")

    def _reads_in_place(self) -> bool:
        """On unified memory a slot is a second copy, which pays only if the mapping is slow and most experts fit."""
        parts, nbytes = [part for layer in self._experts.layers.values() for part in layer.parts], self._experts.nbytes
        if not self._device.unified_memory or self._disk or (not self._in_place and self._spare_bytes() >= nbytes):
            return False
        return (
            all(part.offset % ALIGNMENT == part.stride % ALIGNMENT == 0 for part in parts)
            and all(self._memory.map(part.tensor) for part in parts)
            and (self._in_place or self._spare_bytes() < nbytes / 2)
        )

    def _plan(self, budget: Budget, name: str = "expert cache") -> CachePlan:
        return plan_cache(self._experts, budget, self._device.max_allocation, name)

    def _allocate(self, plan: CachePlan) -> list[Pool]:
        return [Pool(self._memory, pool, self._experts.count) for pool in plan.pools]

    def _allocate_most(self, nbytes: int) -> list[Pool]:
        """Drivers round allocations up, and other programs take memory too, so what was free may not be had."""
        while True:
            plan = self._plan(Budget("bytes", Fraction(nbytes)))
            with suppress(NoRoomError), self._memory.all_or_nothing():
                return self._allocate(plan)
            nbytes = plan.nbytes * 15 // 16

    def host_cache(self, passes_through: bool) -> HostCache | None:
        """Allocates the disk tier's cache. With `passes_through` it would hold second copies, so `auto` is small."""
        if not self._disk:
            return None
        budget, spare = self._request.host_cache, self._memory.pinnable
        if budget.unit == "auto" and passes_through:
            budget = Budget("slots", Fraction(_FEW_TOKENS * self._experts.top_k))
        elif budget.unit == "auto":
            budget = Budget("bytes", Fraction(int(_HOST_SHARE * spare)))
        plan = self._plan(budget, "host cache")
        if plan.nbytes > spare:
            size = format_size(plan.nbytes)
            raise NoRoomError(f"a host cache of {size} does not fit: the host can spare {format_size(spare)}")
        return HostCache(self._memory, self._experts, self._disk, plan)
