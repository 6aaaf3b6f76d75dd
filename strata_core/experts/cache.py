"""The expert cache: its pools, and the operations that bring a layer's experts into them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from strata_core import ops
from strata_core.engine.memory_plan import Planner
from strata_core.experts.plan import Indices
from strata_core.experts.pool import Holdings, Pool, Routing
from strata_core.experts.prefill import PrefillSchedule, Taker
from strata_core.experts.sources import DiskSource, RamSource, Source
from strata_core.experts.stats import CacheStats
from strata_core.runtime.backend import Backend
from strata_core.runtime.queue import Queue
from strata_core.util.progress import progress
from strata_core.weights.experts import ExpertSet

_TIMED_EXPERTS = 24  # enough that the launch counts for little


@dataclass(frozen=True)
class Pass:
    """The work on one wave of a layer's experts."""

    wave: ops.Wave
    groups: ops.Groups
    fetch: list[ops.Operation]  # after these, the groups are known, and gate and up are in place
    meanwhile: ops.Misses  # down, which is in place once a product has pulled this
    collect: Sequence[ops.Operation] = ()  # what follows gate and up


class ExpertCache:
    def __init__(self, backend: Backend, experts: ExpertSet, planner: Planner) -> None:
        """`planner` has allocated."""
        self._memory, self._settings, self._experts = backend.memory, backend.settings, experts
        self._host_cache = planner.host_cache
        self.pools = {layer: pool for pool in planner.pools for layer in pool.plan.layers}
        totals = np.zeros((len(experts.layers), len(ops.Statistic)), np.uint64)
        first = self._memory.place(totals, "cache records")
        self._statistics = {layer: first + row * totals.strides[0] for row, layer in enumerate(experts.layers)}
        self._posted = self._memory.allocate_pinned(totals.shape, np.int64, "tables on their way")
        self.main, self.link = (Queue(backend, runtime) for runtime in backend.runtimes())
        # In a fixed cache, expert e of a layer lies in its slot e, and nothing is looked up or pulled.
        self.is_fixed, self._is_suspect = not self.pools, False
        self.has_misses = any(pool.plan.slots < math.prod(pool.shape) for pool in planner.pools)
        if self.pools:
            self.source: Source = (
                DiskSource(backend, experts, self._host_cache, self.main)
                if self._host_cache
                else RamSource(backend, experts, self.has_misses)
            )
            self._walk = PrefillSchedule(backend, self.pools, self.source, self.main, self.link)
            self._clear()

    def _clear(self) -> None:
        """Empties every tier. The statistics stay."""
        self._walk.forget()
        self.source.clear()
        self.link.synchronise()
        for pool in set(self.pools.values()):
            pool.clear()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Around a step. If it stops half-way, a record may name bytes that never came, so the next starts afresh."""
        if self._is_suspect and not self.is_fixed:
            self._clear()
        self._is_suspect = True
        yield
        self._is_suspect = False

    def invalidate(self) -> None:
        """Empties the cache after a step whose misses may not have arrived."""
        self._clear()

    def _by_layer(self, pool: Pool, slots: Indices, owners: Indices) -> Iterator[tuple[int, Indices, Indices]]:
        """Each layer among `owners`, with its experts and their slots."""
        rows, experts = np.divmod(owners, self._experts.count)
        for row in np.unique(rows).tolist():
            yield pool.plan.layers[row], experts[rows == row], slots[rows == row]

    def _load(self, owners: dict[Pool, Indices]) -> None:
        """Fills each pool from its first slot, with the least score that an expert in use can have."""
        total = sum(len(listed) * pool.plan.slot_bytes for pool, listed in owners.items())
        with progress("loading experts", total, "B") as bar:
            for pool, listed in owners.items():
                for layer, experts, slots in self._by_layer(pool, np.arange(len(listed)), listed):
                    self.source.bring(self.main, pool, layer, experts, slots)
                    self.main.synchronise()
                    bar.update(len(slots) * pool.plan.slot_bytes)
                held = Holdings.empty(pool.plan.slots)
                held.owner[: len(listed)], held.score[: len(listed)] = listed, ops.SCORE_LEAST
                pool.write(held)

    def load_source(self) -> None:
        if self.pools:
            self.source.load()

    def load_all(self) -> None:
        """For a cache that has a slot for every expert, before any step is recorded."""
        self._load({pool: np.arange(pool.plan.slots) for pool in self.pools.values()})
        self.is_fixed = True

    def warm(self, ranking: Sequence[tuple[int, int]]) -> None:
        """Fills an empty cache with the first of these layers' experts. The last of them will be evicted first."""
        owners: dict[Pool, list[int]] = {pool: [] for pool in self.pools.values()}
        for layer, expert in ranking if owners else ():
            if len(listed := owners[pool := self.pools[layer]]) < pool.plan.slots:
                listed.append(pool.row(layer) * self._experts.count + expert)
        self._load({pool: np.array(listed[::-1], int) for pool, listed in owners.items()})

    def end_loans(self) -> None:
        """Refills the slots that prompts borrowed. It must come before a window, and so it follows the first token."""
        while not self.is_fixed and self._walk.loans:
            pool, loan = self._walk.loans.popitem()
            slots, owners, dropped = loan.end()
            self._walk.statistics[pool.plan.layers[0]][ops.Statistic.EVICTIONS] += dropped
            for part in self._by_layer(pool, slots, owners):
                self.source.refill(self.main, pool, *part)

    def matrices(self, layer: int) -> list[ops.Matrix]:
        """Gate, up and down."""
        parts = self._experts.layers[layer].parts
        if not self.pools:
            return [ops.Matrix(self._memory.map(p.tensor) + p.start, p.stride, p.rows) for p in parts]
        pool = self.pools[layer]
        first = pool.row(layer) * self._experts.count if self.is_fixed else 0
        return [
            ops.Matrix(slab + first * stride, stride, part.rows)
            for slab, stride, part in zip(pool.slabs, pool.plan.strides, parts, strict=True)
        ]

    def _sorted(self, routing: Routing, wave: ops.Wave, slots: int = 0, statistics: int = 0) -> Pass:
        groups = routing.groups.bounded(wave.last - wave.first, routing.pairs)
        sort = ops.SortByExpert(routing.ids, routing.pairs, self._experts.count, wave, groups, slots, statistics)
        return Pass(wave, groups, [sort], ops.Misses())

    def window_waves(self, layer: int, pairs: int) -> list[range]:
        """Experts go by ranges of ids, which need no host to see the routing, and which always fit."""
        count, slots = self._experts.count, self.pools[layer].plan.slots
        size = count if pairs <= slots else slots
        return [range(first, min(first + size, count)) for first in range(0, count, size)]

    def window_passes(self, routing: Routing) -> Iterator[Pass]:
        layer, count = routing.layer, self._experts.count
        if self.is_fixed:
            yield self._sorted(routing, ops.Wave(0, count), statistics=self._statistics[layer])
            return
        pool, lru = self.pools[layer], self._settings.text("CACHE_POLICY") == "lru"
        misses, fetch, meanwhile = self.source.for_window(pool, layer)
        for wave in self.window_waves(layer, routing.pairs):
            resolve = pool.resolve(routing, wave, self._statistics[layer], misses, lru)
            yield Pass(ops.Wave(wave.start, wave.stop), routing.groups, [resolve, *fetch], meanwhile)

    def prompt_passes(self, routing: Routing, in_order: bool, taker: Taker | None) -> Iterator[Pass]:
        """Unless the cache is fixed, `main` must run them as they come. `in_order` promises every layer in turn."""
        layer, slots, statistics = routing.layer, 0, 0
        following = layer + 1 if in_order and layer + 1 in self.pools else None
        if self.is_fixed:
            waves, statistics = iter([ops.Wave(0, self._experts.count)]), self._statistics[layer]
        elif in_order and not self._host_cache and routing.tokens >= self._settings.integer("PREFILL_STREAM_MIN"):
            waves, slots = self._walk.streamed(layer, following), self._walk.slots
        else:
            waves, slots = self._walk.staged(layer, following, routing.ids, routing.pairs, taker), self._walk.slots
        for wave in waves:
            size = wave.last - wave.first if self._settings.flag("PREFILL_GROUP_GATHER") else 1
            for first in range(wave.first, wave.last, size):
                yield self._sorted(routing, ops.Wave(first, first + size, wave.ranks), slots, statistics)

    def time_the_link(self) -> float:
        """Seconds for an expert of average size. It writes over slots, so the cache must be empty."""
        (layer, pool), layers, times = next(iter(self.pools.items())), self._experts.layers, []
        some = np.arange(min(pool.plan.slots, self._experts.count, _TIMED_EXPERTS))
        for _ in range(3):
            start = perf_counter()
            self.source.bring(self.main, pool, layer, some, some)
            self.main.synchronise()
            times.append(perf_counter() - start)
        return min(times) / (len(some) * layers[layer].nbytes) * fmean(each.nbytes for each in layers.values())

    def post_counts(self) -> None:
        """Queues a copy of the statistics. Behind a running step, that costs the host no wait of its own."""
        self.main.submit(ops.Copy(min(self._statistics.values()), self._posted.ctypes.data, self._posted.nbytes // 4))

    @property
    def posted_counts(self) -> NDArray[np.int64]:
        """[layers, len(ops.Statistic)] of decode steps, up to the last `post_counts` that the device has finished."""
        return self._posted

    @property
    def can_read_ahead(self) -> bool:
        return bool(self._host_cache) and not self.is_fixed and self._settings.flag("IO_PREFETCH")

    def read_ahead(self, layer: int, ids: int, pairs: int) -> None:
        """Starts reading those of a guess at a layer's routing that are in neither cache. The device is idle."""
        if self._host_cache:
            guessed = np.unique(self._memory.download(ids, (pairs,), np.int32))
            self._host_cache.read_ahead(layer, guessed[self.pools[layer].resident_slots(layer)[guessed] < 0])

    @property
    def stats(self) -> CacheStats:
        layers, host = self._experts.layers, self._host_cache
        counts = self._memory.download(min(self._statistics.values()), self._posted.shape, np.int64)
        if self.pools:
            counts += [self._walk.statistics[layer] for layer in layers]
        hit_bytes, miss_bytes, _ = (np.array([layer.nbytes for layer in layers.values()]) @ counts).tolist()
        tiers = {"cache": hit_bytes, "mapping": miss_bytes, "host_cache": 0, "disk": 0}
        if host:
            tiers |= {"mapping": 0, "host_cache": host.hit_bytes, "disk": host.read_bytes}
        hits, misses, evictions = counts.sum(axis=0).tolist()
        return CacheStats(hits, misses, evictions, tiers)
