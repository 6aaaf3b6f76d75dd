"""Where missed experts come from, and the operations that copy them into slots."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from strata_core.backend import operations as ops
from strata_core.backend.backend import Backend
from strata_core.backend.queue import Queue
from strata_core.backend.steps import HostTurn
from strata_core.cache.host_cache import HostCache
from strata_core.cache.plan import Indices
from strata_core.cache.pool import Pool
from strata_core.sizes import MIB
from strata_core.weights.experts import ExpertSet


def _listed(sources: Indices, slots: Indices) -> Indices:
    """As `ops.Misses.words`."""
    words = np.empty(1 + 2 * len(slots), np.int32)
    words[0], words[1::2], words[2::2] = len(slots), sources, slots
    return words


class Source(ABC):
    def __init__(self, backend: Backend, experts: ExpertSet) -> None:
        self._memory, self._experts, self._blocks = backend.memory, experts, backend.settings.integer("PULL_BLOCKS")
        self._words = self._memory.allocate(4 * (1 + 2 * experts.count), "cache records")

    def _misses(self, pool: Pool, layer: int, words: int, places: Iterable[tuple[int, int]]) -> ops.Misses:
        """`places` has the address and the stride of the gate, up and down matrices to copy from."""
        parts = zip(places, pool.slabs, pool.plan.strides, self._experts.layers[layer].parts, strict=True)
        gate, up, down = (ops.Part(*place, slab, stride, part.nbytes) for place, slab, stride, part in parts)
        return ops.Misses(words, (gate, up, down), self._blocks)

    @abstractmethod
    def for_window(self, pool: Pool, layer: int) -> tuple[int, list[ops.Operation], ops.Misses]:
        """Where Resolve is to list the misses, what then fetches them, and what is left for a product to pull."""

    @abstractmethod
    def bring(self, queue: Queue, pool: Pool, layer: int, experts: Indices, slots: Indices) -> None:
        """Queues the copies of experts that the host has chosen."""

    def refill(self, queue: Queue, pool: Pool, layer: int, experts: Indices, slots: Indices) -> None:
        self.bring(queue, pool, layer, experts, slots)

    def holds_up_the_host(self, layer: int) -> bool:
        """Whether `bring` returns only when its copies are all but done."""
        return True

    def clear(self) -> None:  # noqa: B027 - only some have anything to forget
        """After a failure."""


class MappingSource(Source):
    """The file's mapping, which the device reads where it can, and which otherwise goes through a pinned ring."""

    def __init__(self, backend: Backend, experts: ExpertSet) -> None:
        super().__init__(backend, experts)
        self._refills_by_parts = backend.settings.flag("REFILL_PARTS")
        self._is_mapped = {
            number: all(self._memory.map(part.tensor) for part in layer.parts)
            for number, layer in experts.layers.items()
        }
        self._pulls: dict[int, ops.Pull | ops.PullThroughRing] = {}  # by layer, for prompts
        if not (self._refills_by_parts and all(self._is_mapped.values())):
            self._ring_bytes = backend.settings.integer("RING_MIB") * MIB
            self._ring = self._memory.allocate(self._ring_bytes, "the ring", pinned=True)
            self._ring_words = self._memory.allocate(4 * (1 + 2 * experts.count), "the ring", pinned=True)

    def _pull(self, pool: Pool, layer: int, through_ring: bool) -> ops.Pull | ops.PullThroughRing:
        parts = self._experts.layers[layer].parts
        if not through_ring:
            places = ((self._memory.map(part.tensor) + part.start, part.stride) for part in parts)
            return ops.Pull(self._misses(pool, layer, self._words, places))
        places = ((part.tensor.shard.address + part.offset, part.stride) for part in parts)
        return ops.PullThroughRing(self._misses(pool, layer, self._ring_words, places), self._ring, self._ring_bytes)

    def for_window(self, pool: Pool, layer: int) -> tuple[int, list[ops.Operation], ops.Misses]:
        pull = self._pull(pool, layer, not self._is_mapped[layer])
        misses, none = pull.misses, ops.Part()
        if not self._is_mapped[layer]:
            return misses.words, [pull], ops.Misses()
        # The link, not the arithmetic, sets the pace, so the products of gate and up hide behind down's copy.
        gate, up, down = misses.parts
        return (
            misses.words,
            [ops.Pull(replace(misses, parts=(gate, up, none)))],
            replace(misses, parts=(none, none, down)),
        )

    def bring(self, queue: Queue, pool: Pool, layer: int, experts: Indices, slots: Indices) -> None:
        if layer not in self._pulls:
            self._pulls[layer] = self._pull(pool, layer, not self._is_mapped[layer])
        _submit(queue, self._pulls[layer], experts, slots)

    def refill(self, queue: Queue, pool: Pool, layer: int, experts: Indices, slots: Indices) -> None:
        if not self._refills_by_parts or self._is_mapped[layer]:
            return _submit(queue, self._pull(pool, layer, not self._refills_by_parts), experts, slots)
        for part, slab, stride in zip(self._experts.layers[layer].parts, pool.slabs, pool.plan.strides, strict=True):
            first = part.tensor.shard.address + part.offset
            for expert, slot in zip(experts.tolist(), slots.tolist(), strict=True):
                self._memory.copy(slab + slot * stride, first + expert * part.stride, part.nbytes)

    def holds_up_the_host(self, layer: int) -> bool:
        return not self._is_mapped[layer]


class DiskSource(Source):
    """The disk, through the host's cache. The device never reads the mapping."""

    def __init__(self, backend: Backend, experts: ExpertSet, host_cache: HostCache, queue: Queue) -> None:
        super().__init__(backend, experts)
        self._cache, self._queue = host_cache, queue
        self._resolved = self._memory.allocate_pinned((1 + 2 * experts.count,), np.int32, "cache records")

    def for_window(self, pool: Pool, layer: int) -> tuple[int, list[ops.Operation], ops.Misses]:
        return self._resolved.ctypes.data, [HostTurn(partial(self._serve_window, pool, layer))], ops.Misses()

    def _serve_window(self, pool: Pool, layer: int) -> None:
        experts, slots = self._resolved[1 : 1 + 2 * self._resolved[0]].reshape(-1, 2).T
        self.bring(self._queue, pool, layer, experts, slots, learns=True)

    def bring(
        self, queue: Queue, pool: Pool, layer: int, experts: Indices, slots: Indices, learns: bool = False
    ) -> None:
        host = self._cache.pools[layer]
        pull = ops.Pull(
            self._misses(pool, layer, self._words, ((slab.ctypes.data, slab.strides[0]) for slab in host.slabs))
        )
        for first in range(0, len(experts), host.plan.slots):
            piece = slice(first, first + host.plan.slots)
            queue.synchronise()
            _submit(queue, pull, self._cache.fetch(layer, experts[piece], learns), slots[piece])

    def clear(self) -> None:
        self._cache.clear()


def _submit(queue: Queue, pull: ops.Pull | ops.PullThroughRing, sources: Indices, slots: Indices) -> None:
    queue.send(pull.misses.words, _listed(sources, slots))
    queue.submit(pull)
