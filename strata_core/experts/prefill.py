"""Schedules a prefill's misses. The host places the experts, and the device sorts the tokens.

A layer's missing experts go through staging slots in batches: one crosses PCIe while the one before is computed.

- A *staged* prefill waits for the router, and fetches what it chose. PCIe would be idle until then, so it prefetches
  the missing experts that earlier prefills used most. The first batch has those and the residents.
- A *streamed* prefill fetches every missing expert, chosen or not. It need not wait for the router, so a layer's first
  batch crosses PCIe during the layer before.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from strata_core import ops
from strata_core.experts.plan import Indices
from strata_core.experts.pool import Pool, Routing
from strata_core.experts.sources import Source
from strata_core.experts.staging_slots import StagingSlots
from strata_core.runtime.backend import Backend
from strata_core.runtime.queue import Queues
from strata_core.util.sizes import MIB

# The most of a pool that each kind of prefill borrows. A borrowed slot costs a hit now, and its refill later.
_STAGED_SHARE, _STREAMED_SHARE = 0.25, 0.9
_DEMAND_MEMORY = 0.75  # from one staged chunk to the next

# CPU offload gets each pair's expert, and the missing experts and their uses, busiest first. It returns how many of
# the last it takes.
Taker = Callable[[Indices, Indices, Indices], int]


@dataclass(frozen=True)
class _Batch:
    layer: int
    ranks: range  # of the experts that are computed together
    missing: Indices  # those of them that must be brought
    slots: Indices


@dataclass(frozen=True)
class _LayerPlan:
    table: NDArray[np.int32]  # [2, experts]: each one's rank, or -1 if it was not chosen, and its slot
    batches: list[_Batch]


class PrefillSchedule:
    def __init__(self, backend: Backend, pools: dict[int, Pool], source: Source, queues: Queues) -> None:
        self._memory, self._pools, self._source = backend.memory, pools, source
        self._main, self._copy = queues
        self._batch_size = backend.settings.integer("PROMPT_WAVE")
        self._prefetch_bytes = backend.settings.integer("PROMPT_GUESS_MIB") * MIB
        self._lru = backend.settings.text("CACHE_POLICY") == "lru"
        self._experts = next(iter(pools.values())).shape[1]
        self._table = self._memory.empty((2, self._experts), np.int32, "cache records")
        self._ahead: _LayerPlan | None = None  # the next layer's, whose first batch is on its way
        self._prefetched: _Batch | None = None  # a staged prefill's, for the next layer, also on its way
        # By layer: decayed sums of the square root of each expert's tokens, so that steady use outweighs a burst.
        self._demand = defaultdict[int, NDArray[np.float64]](partial(np.zeros, self._experts))
        self.slots = self._table[1]  # on the device, for the layer whose waves are being yielded
        self.staging: dict[Pool, StagingSlots] = {}
        self.statistics = {layer: np.zeros(len(ops.Statistic), np.int64) for layer in pools}

    def forget(self) -> None:
        self._ahead, self._prefetched, self.staging = None, None, {}
        self._demand.clear()

    def staged(self, routing: Routing, following: int | None, taker: Taker | None) -> Iterator[ops.Wave]:
        """Yields a layer's waves. The caller launches each one's work on the main queue before it asks for the next.

        If there is a `following` layer, the next call must be for that.
        """
        layer, pairs = routing.layer, routing.pairs
        places = self._borrow_staged(layer, pairs).places(layer)
        routed = self._memory.download(routing.ids).ravel()
        uses = np.bincount(routed + 1, minlength=self._experts + 1)[1:]
        self._demand[layer] = _DEMAND_MEMORY * self._demand[layer] + np.sqrt(uses)
        # The busiest come first, so they get the empty slots, and the batch that no copy hides is the lightest.
        chosen = np.argsort(-uses, kind="stable")[: np.count_nonzero(uses)]
        self._count(layer, places[chosen])
        if prefetched := self._prefetched:
            assert prefetched.layer == layer
            places[prefetched.missing], self._prefetched = prefetched.slots, None
        if taker:
            is_missing = places[chosen] < 0
            missing = chosen[is_missing]
            taken = taker(routed, missing, uses[missing])
            chosen = np.concatenate([chosen[~is_missing], missing[: len(missing) - taken]])
        plan = self._plan(layer, places, chosen, self._batch_size, has_head_start=False)
        return self._waves(plan, None if following is None else partial(self._plan_prefetch, following, pairs))

    def streamed(self, layer: int, following: int | None) -> Iterator[ops.Wave]:
        """Yields a layer's waves, as `staged` does."""
        plan, self._ahead = self._ahead or self._plan_streamed(layer, has_head_start=False), None
        return self._waves(plan, None if following is None else partial(self._start_streaming, following))

    def staging_of(self, layer: int) -> StagingSlots:
        if (pool := self._pools[layer]) not in self.staging:
            self.staging[pool] = StagingSlots(pool, self._lru)
        return self.staging[pool]

    def _count(self, layer: int, places: Indices) -> None:
        hits = int(np.count_nonzero(places >= 0))
        self.statistics[layer] += hits, len(places) - hits, 0

    def _borrow_staged(self, layer: int, pairs: int) -> StagingSlots:
        """Only a chunk's first call for a pool takes any, so later ones may come while its slots are in use."""
        staging = self.staging_of(layer)
        staging.borrow(min(2 * self._batch_size, pairs, _most(staging, _STAGED_SHARE)), layers_at_once=1)
        return staging

    def _plan_prefetch(self, layer: int, pairs: int) -> _Batch | None:
        """A prefetch is worth only PCIe's idle time, so a source that takes the host's gets none."""
        most = self._prefetch_bytes // self._pools[layer].plan.slot_bytes
        if not most or self._source.blocks_the_host(layer):
            return None
        staging = self._borrow_staged(layer, pairs)
        if staging.room(layer):  # the likeliest should stay, and a prefetch only passes through
            return None
        demand, slots = self._demand[layer] * (staging.places(layer) < 0), staging.next_half()[:most]
        likely = np.argsort(-demand, kind="stable")[: min(len(slots), np.count_nonzero(demand))]
        self._prefetched = _Batch(layer, range(0), likely, slots[: len(likely)])
        return self._prefetched

    def _start_streaming(self, layer: int) -> _Batch:
        self._ahead = self._plan_streamed(layer, has_head_start=True)
        return self._ahead.batches[0]

    def _plan_streamed(self, layer: int, has_head_start: bool) -> _LayerPlan:
        staging = self.staging_of(layer)
        staging.borrow(_most(staging, _STREAMED_SHARE), layers_at_once=2)  # only the pool's first layer takes any
        self._count(layer, places := staging.places(layer))
        return self._plan(layer, places, np.arange(self._experts), self._experts, has_head_start)

    def _plan(self, layer: int, places: Indices, chosen: Indices, batch_size: int, has_head_start: bool) -> _LayerPlan:
        staging = self.staging_of(layer)
        table = np.full((2, self._experts), -1, np.int32)
        table[1] = places
        is_there = places[chosen] >= 0
        there, missing = chosen[is_there], chosen[~is_there]
        table[0, np.concatenate([there, missing])] = np.arange(len(chosen))

        kept, first, last = staging.keep(layer, missing), 0, len(there)
        batches = []
        if not has_head_start or not missing.size:
            batches.append(_Batch(layer, range(last), missing[:0], missing[:0]))
            first = last
        while missing.size:
            slots = np.concatenate([kept, staging.next_half()])[: min(batch_size, len(missing))]
            brought, missing, kept = missing[: len(slots)], missing[len(slots) :], kept[len(slots) :]
            table[1, brought], last = slots, last + len(slots)
            batches.append(_Batch(layer, range(first, last), brought, slots))
            first = last
        return _LayerPlan(table, batches)

    def _waves(self, plan: _LayerPlan, look_ahead: Callable[[], _Batch | None] | None) -> Iterator[ops.Wave]:
        self._main.send(self._table, plan.table)
        for batch, coming in zip(plan.batches, [*plan.batches[1:], None], strict=True):
            if coming is None and look_ahead:
                coming = look_ahead()
            self._main.follow(self._copy)  # this batch has arrived
            self._copy.follow(self._main)  # and the last one's slots have been read
            goes_first = coming is not None and not self._source.blocks_the_host(coming.layer)
            if goes_first:
                self._bring(coming)
            if batch.ranks:
                yield ops.Wave(batch.ranks.start, batch.ranks.stop, self._table)
            if not goes_first:
                self._bring(coming)

    def _bring(self, batch: _Batch | None) -> None:
        if batch and batch.missing.size:
            self._source.bring(self._copy, self._pools[batch.layer], batch.layer, batch.missing, batch.slots)


def _most(staging: StagingSlots, share: float) -> int:
    slots = staging.usable
    return max(int(share * slots), min(2, slots))
