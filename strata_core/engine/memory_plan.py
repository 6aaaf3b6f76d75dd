"""Divides the device's free memory between the arena, whose size goes with the prefill chunk, and the expert cache.

It plans by allocating, and by giving back what does not suit. So a plan that has been made holds. The KV cache's pages
are only counted: they will lie in the expert cache's slots, or in memory that the plan leaves free.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import product

from strata_core.engine.context_plan import ContextPlan, ContextPlanner, PageDemand
from strata_core.engine.placement import Placement
from strata_core.engine.request import MIN_CHUNK, Request
from strata_core.experts.budget import Budget
from strata_core.experts.host_cache import HostCache
from strata_core.experts.plan import CachePlan, plan_cache
from strata_core.experts.pool import Pool
from strata_core.ops import MAX_GEMV_TOKENS, MAX_PAIRS, MAX_TOKENS
from strata_core.ops.tensor import Tensor
from strata_core.runtime.backend import Backend
from strata_core.runtime.memory import ALIGNMENT, NoRoomError
from strata_core.util.errors import InputError
from strata_core.util.sizes import MIB, format_size
from strata_core.weights.experts import ExpertSet

SHORT_CHUNK = 256  # a chunk this short yields no more to the cache
_WORK_SHARE = 1 / 4  # of what it shares with an automatic cache, the most that an automatic chunk takes
_DRIVER_SHARE = 1 / 4  # of VRAM_HEADROOM_MIB, what a GPU needs beside a named cache, for kernels and graphs
_HOST_SHARE = 4 / 5  # of the RAM that can be spared, the most that an automatic host cache takes
_FEW_TOKENS = 4  # a cache that holds the experts of fewer tokens than this seldom hits, unless that is half of them
_NO_PAGES = PageDemand(0, 0, 1, None)


@dataclass(frozen=True)
class MemoryPlan:
    chunk: int  # tokens of a prefill at a time
    headroom: int  # bytes of work space for them
    cache: CachePlan
    host_cache: CachePlan | None = None  # on the disk tier
    useful_slots: int = 0
    context: ContextPlan | None = None  # for a whole model
    layers_in_ram: int = 0  # those whose dense weights do not fit the device
    dense_ram_bytes: int = 0

    def lines(self) -> list[str]:
        first, *others = self._expert_lines()
        if self.layers_in_ram:
            size = format_size(self.dense_ram_bytes)
            others.insert(
                0, f"{size} of dense weights, of {self.layers_in_ram} layers, cross PCIe from RAM in every step"
            )
        return [first, *([str(self.context)] if self.context else []), *others]

    def _expert_lines(self) -> list[str]:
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
    context: ContextPlanner | None = None,
    lengths: Sequence[int] = (0,),
) -> tuple[MemoryPlan, list[Pool], HostCache | None]:
    """Allocates the `work_space` for the first of the context `lengths` and `chunks` that fit, and then the caches."""
    memory, planner = backend.memory, experts and _CachePlanner(backend, experts, request, placement)
    host_cache = planner.host_cache(passes_through=True) if planner and planner.would_take_the_ram() else None
    attempts = list(product(lengths, chunks))
    for tokens, chunk in attempts:
        demand = context.demand(tokens, chunk) if context else _NO_PAGES
        try:
            with memory.all_or_nothing():
                headroom = memory.bind(work_space(chunk), "work space").nbytes
                pools = planner.pools(chunk, headroom, demand) if planner else []
                plans = tuple(pool.plan for pool in pools)
                _require_free(backend, demand.own_bytes(plans), demand)
            break
        except NoRoomError:
            if (tokens, chunk) == attempts[-1]:
                raise
    layers = len(experts.layers) if experts else 0
    cache = CachePlan(plans, layers * experts.count if experts else 0)
    if planner and not host_cache:
        never_misses = cache.is_complete and (
            not demand.lendable_pages(plans) or demand.own_bytes() <= _spare_bytes(backend, placement)
        )
        host_cache = planner.host_cache(never_misses, backend.device.unified_memory * demand.own_bytes(plans))
    spare = _spare_bytes(backend, placement) - placement.paged_bytes
    planned = context.plan(demand, chunk, plans, spare) if context else None
    useful = layers * min(_FEW_TOKENS * experts.top_k, experts.count // 2) if experts else 0
    plan = MemoryPlan(chunk, headroom, cache, host_cache.plan if host_cache else None, useful, planned)
    return plan, pools, host_cache


def least_room(
    backend: Backend, experts: ExpertSet | None, request: Request, work_space: Sequence[Tensor], demand: PageDemand
) -> int:
    """Returns the memory that a plan needs beside the dense weights. An automatic cache gets one batch's experts."""
    nbytes = backend.settings.integer("VRAM_HEADROOM_MIB") * MIB + demand.own_bytes()
    if experts:
        budget, one_batch = request.expert_cache, Budget("slots", Fraction(MAX_GEMV_TOKENS * experts.top_k))
        budget = one_batch if budget.unit == "auto" else budget
        nbytes += plan_cache(experts, budget, backend.device.max_allocation).nbytes
    return nbytes + sum(tensor.nbytes for tensor in work_space)


def _require_free(backend: Backend, nbytes: int, demand: PageDemand) -> None:
    if nbytes > (free := backend.memory.free_bytes()):
        where = f"{backend.device.name} ({format_size(free)} free)"
        raise NoRoomError(f"no room for {format_size(nbytes)} of {demand} in {where}")


def _spare_bytes(backend: Backend, placement: Placement) -> int:
    """Returns the free memory that an automatic size may take."""
    free = backend.memory.free_bytes()
    if backend.device.unified_memory and not placement.disk:  # the system needs its share of the same RAM
        free = min(free, backend.memory.pinnable)
    return max(0, free - backend.settings.integer("VRAM_HEADROOM_MIB") * MIB)


class _CachePlanner:
    """Sizes and allocates the expert cache and the host cache."""

    def __init__(self, backend: Backend, experts: ExpertSet, request: Request, placement: Placement) -> None:
        self._device, self._memory, self._experts, self._request = backend.device, backend.memory, experts, request
        self._backend, self._disk, self._in_place = backend, placement.disk, placement.in_place
        self._spare_bytes = partial(_spare_bytes, backend, placement)
        self._spared = backend.settings.integer("VRAM_HEADROOM_MIB") * MIB

    def pools(self, chunk: int, headroom: int, demand: PageDemand) -> list[Pool]:
        """Allocates the expert cache beside the work space for `chunk`, or says that a shorter chunk is needed."""
        budget, name, free = self._request.expert_cache, self._device.name, self._memory.free_bytes()
        if budget.unit != "auto":
            _require_free(self._backend, demand.own_bytes(), demand)
            driver = self._device.is_gpu * _DRIVER_SHARE * self._spared
            plan, room = self._plan(budget), max(0, free - demand.own_bytes() - driver)
            if plan.nbytes > room:
                size = format_size(plan.nbytes)
                raise NoRoomError(f"an expert cache of {size} does not fit: {name} has room for {format_size(room)}")
            return self._allocate(plan)
        if self._reads_in_place():
            return []
        spare = self._spare_bytes()
        crowds_the_cache = spare < self._experts.nbytes and headroom > _WORK_SHARE * (headroom + spare)
        if crowds_the_cache and chunk > SHORT_CHUNK and self._request.chunk_may_yield:
            raise NoRoomError("the work space crowds the cache")
        try:
            largest = self._plan(Budget("bytes", Fraction(spare)))
            if demand.own_bytes(largest.pools) > spare - largest.nbytes:  # too few slots, or too small for pages
                _require_free(self._backend, demand.own_bytes(), demand)
                spare, free = max(0, spare - demand.own_bytes()), free - demand.own_bytes()
            return self._allocate_most(spare)
        except InputError as error:
            spared = f"STRATA_VRAM_HEADROOM_MIB spares {format_size(self._spared)}"
            raise NoRoomError(f"{name} has {format_size(free)} free and {spared}, so {error}") from None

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
        return [Pool(self._memory, pool, self._experts.count, self._experts.order) for pool in plan.pools]

    def _allocate_most(self, nbytes: int) -> list[Pool]:
        """Drivers round allocations up, and other programs take memory too, so what was free may not be had."""
        while True:
            plan = self._plan(Budget("bytes", Fraction(nbytes)))
            with suppress(NoRoomError), self._memory.all_or_nothing():
                return self._allocate(plan)
            nbytes = plan.nbytes * 15 // 16

    def host_cache(self, passes_through: bool, promised: int = 0) -> HostCache | None:
        """Allocates the disk tier's cache. With `passes_through` it would hold second copies, so `auto` is small.

        The `promised` bytes of RAM are left to the KV cache.
        """
        if not self._disk:
            return None
        budget, spare = self._request.host_cache, max(0, self._memory.pinnable - promised)
        if budget.unit == "auto" and passes_through:
            budget = Budget("slots", Fraction(_FEW_TOKENS * self._experts.top_k))
        elif budget.unit == "auto":
            budget = Budget("bytes", Fraction(int(_HOST_SHARE * spare)))
        plan = self._plan(budget, "host cache")
        if plan.nbytes > spare:
            size = format_size(plan.nbytes)
            raise NoRoomError(f"a host cache of {size} does not fit: the host can spare {format_size(spare)}")
        return HostCache(self._memory, self._experts, self._disk, plan)
