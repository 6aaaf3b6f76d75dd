"""Where missed experts come from, and the operations that copy them into slots."""

import logging
import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from strata_core import ops
from strata_core.experts.host_cache import HostCache
from strata_core.experts.plan import Indices
from strata_core.experts.pool import Pool
from strata_core.runtime.backend import Backend
from strata_core.runtime.command_list import HostCallback
from strata_core.runtime.memory import NoRoomError
from strata_core.runtime.queue import Queue
from strata_core.util.progress import progress
from strata_core.util.sizes import MIB, format_size
from strata_core.weights.experts import ExpertSet
from strata_core.weights.gguf_file import Tensor

Places = Iterable[tuple[int, int]]  # the address and the stride of the gate, up and down matrices


class Source(ABC):
    def __init__(self, backend: Backend, experts: ExpertSet, has_ring: bool) -> None:
        self._memory, self._experts, self._blocks = backend.memory, experts, backend.settings.integer("PULL_BLOCKS")
        self.words = self._memory.allocate(4 * (1 + 2 * experts.count), "cache records")
        self.ring_threads = 0  # the most that fill the ring; 0 is all of STRATA_RING_THREADS
        if has_ring:
            self._ring_bytes = backend.settings.integer("RING_MIB") * MIB
            self._ring = self._memory.allocate(self._ring_bytes, "the ring", pinned=True)
            self._ring_words = self._memory.allocate(4 * (1 + 2 * experts.count), "the ring", pinned=True)

    def misses(self, pool: Pool, layer: int, words: int, places: Places) -> ops.Misses:
        parts = zip(places, pool.slabs, pool.plan.strides, self._experts.layers[layer].parts, strict=True)
        gate, up, down = (ops.Part(*place, slab, stride, part.nbytes) for place, slab, stride, part in parts)
        return ops.Misses(words, (gate, up, down), self._blocks)

    def _pull(self, pool: Pool, layer: int, places: Places, through_ring: bool) -> ops.Fetch | ops.FetchThroughRing:
        if not through_ring:
            return ops.Fetch(self.misses(pool, layer, self.words, places))
        misses = self.misses(pool, layer, self._ring_words, places)
        return ops.FetchThroughRing(misses, self._ring, self._ring_bytes)

    def _submit(self, queue: Queue, pull: ops.Fetch | ops.FetchThroughRing, sources: Indices, slots: Indices) -> None:
        words = np.empty(1 + 2 * len(slots), np.int32)
        words[0], words[1::2], words[2::2] = len(slots), sources, slots
        queue.send(pull.misses.words, words)
        queue.submit(pull if isinstance(pull, ops.Fetch) else replace(pull, threads=self.ring_threads))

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

    def load(self) -> None:  # noqa: B027 - only some have anything to load
        """Does the slow part of getting ready, once the plan has been printed."""

    def clear(self) -> None:  # noqa: B027 - only some have anything to forget
        """After a failure."""


class RamSource(Source):
    """The device reads the file's mapping if it can, or else a pinned copy. Failing both, misses go through a ring."""

    def __init__(self, backend: Backend, experts: ExpertSet, has_misses: bool) -> None:
        """A cache with a slot for every expert has no misses, and is not worth a copy."""
        memory, self._threads = backend.memory, backend.settings.integer("RING_THREADS")
        tensors = dict.fromkeys(part.tensor for layer in experts.layers.values() for part in layer.parts)
        self._on_device = {tensor: memory.map(tensor) for tensor in tensors}
        self._unmapped = [tensor for tensor in tensors if not self._on_device[tensor]]
        self._copies = _pinned_copies(backend, self._unmapped) if has_misses and memory.may_register else {}
        self._on_device |= {tensor: copy.ctypes.data for tensor, copy in self._copies.items()}
        self.uses_ring, self._has_misses = not all(self._on_device.values()), has_misses
        self._refills_directly = backend.settings.flag("REFILL_PARTS")
        self._pulls: dict[int, ops.Fetch | ops.FetchThroughRing] = {}  # by layer
        super().__init__(backend, experts, has_ring=self.uses_ring or not self._refills_directly)
        if self._unmapped and has_misses and memory.may_register:
            size = format_size(sum(tensor.nbytes for tensor in self._unmapped))
            cannot = f"the device cannot read {self._unmapped[0].shard.path.name!r} in place"
            if self._copies:
                logging.getLogger("strata").info(f"{cannot}, so {size} of experts are copied to pinned memory")
            else:
                logging.getLogger("strata").warning(f"{cannot}, nor pin {size}: misses go through a pinned ring")

    def load(self) -> None:
        """Fills the pinned copies. For the ring it faults the mapping in, or each first miss would wait for that."""
        nbytes = sum(tensor.nbytes for tensor in self._unmapped)
        if not self._copies and (not self._has_misses or nbytes > self._memory.pinnable):
            return
        with progress("reading experts", nbytes, "B") as bar, ThreadPoolExecutor(self._threads) as pool:
            for tensor in pool.map(self._load_tensor, self._unmapped):
                bar.update(tensor.nbytes)

    def _load_tensor(self, tensor: Tensor) -> Tensor:
        if tensor in self._copies:
            np.copyto(self._copies[tensor], tensor.data)
        else:
            tensor.data.reshape(-1)[:: mmap.PAGESIZE].max()
        return tensor

    def host_places(self, layer: int) -> Places:
        """The CPU reads the pinned copy if there is one, so that the system can drop the file's pages."""
        for part in self._experts.layers[layer].parts:
            data = self._copies.get(part.tensor, part.tensor.data)
            yield data.ctypes.data + part.start, part.stride

    def _layer_pull(self, pool: Pool, layer: int) -> ops.Fetch | ops.FetchThroughRing:
        if layer not in self._pulls:
            parts, through_ring = self._experts.layers[layer].parts, self.holds_up_the_host(layer)
            on_device = ((self._on_device[part.tensor] + part.start, part.stride) for part in parts)
            self._pulls[layer] = self._pull(
                pool, layer, self.host_places(layer) if through_ring else on_device, through_ring
            )
        return self._pulls[layer]

    def for_window(self, pool: Pool, layer: int) -> tuple[int, list[ops.Operation], ops.Misses]:
        pull = self._layer_pull(pool, layer)
        misses, none = pull.misses, ops.Part()
        if isinstance(pull, ops.FetchThroughRing):
            return misses.words, [pull], ops.Misses()
        # The link, not the arithmetic, sets the pace, so the products of gate and up hide behind down's copy.
        gate, up, down = misses.parts
        return (
            misses.words,
            [ops.Fetch(replace(misses, parts=(gate, up, none)))],
            replace(misses, parts=(none, none, down)),
        )

    def bring(self, queue: Queue, pool: Pool, layer: int, experts: Indices, slots: Indices) -> None:
        self._submit(queue, self._layer_pull(pool, layer), experts, slots)

    def refill(self, queue: Queue, pool: Pool, layer: int, experts: Indices, slots: Indices) -> None:
        if self._refills_directly:
            self.bring(queue, pool, layer, experts, slots)
        else:
            self._submit(queue, self._pull(pool, layer, self.host_places(layer), through_ring=True), experts, slots)

    def holds_up_the_host(self, layer: int) -> bool:
        return not all(self._on_device[part.tensor] for part in self._experts.layers[layer].parts)


def _pinned_copies(backend: Backend, tensors: list[Tensor]) -> dict[Tensor, NDArray[np.uint8]]:
    """Pinned memory for all of these tensors, not yet filled, or for none of them."""
    memory = backend.memory
    if not tensors or sum(tensor.nbytes for tensor in tensors) > memory.pinnable:
        return {}
    try:
        with memory.pinning_weights(), memory.all_or_nothing():
            return {t: memory.allocate_pinned(t.data.shape, np.uint8, "a copy of the experts") for t in tensors}
    except NoRoomError:
        return {}


class DiskSource(Source):
    """The disk, through the host's cache. The device never reads the mapping."""

    def __init__(self, backend: Backend, experts: ExpertSet, host_cache: HostCache, queue: Queue) -> None:
        super().__init__(backend, experts, has_ring=not host_cache.is_pinned)
        self._cache, self._queue = host_cache, queue
        self._resolved = self._memory.allocate_pinned((1 + 2 * experts.count,), np.int32, "cache records")

    def for_window(self, pool: Pool, layer: int) -> tuple[int, list[ops.Operation], ops.Misses]:
        return self._resolved.ctypes.data, [HostCallback(partial(self._serve_window, pool, layer))], ops.Misses()

    def _serve_window(self, pool: Pool, layer: int) -> None:
        experts, slots = self._resolved[1 : 1 + 2 * self._resolved[0]].reshape(-1, 2).T
        self.bring(self._queue, pool, layer, experts, slots, learns=True)

    def bring(
        self, queue: Queue, pool: Pool, layer: int, experts: Indices, slots: Indices, learns: bool = False
    ) -> None:
        host = self._cache.pools[layer]
        places = ((slab.ctypes.data, slab.strides[0]) for slab in host.slabs)
        pull = self._pull(pool, layer, places, through_ring=not self._cache.is_pinned)
        for first in range(0, len(experts), host.plan.slots):
            piece = slice(first, first + host.plan.slots)
            queue.synchronise()
            self._submit(queue, pull, self._cache.fetch(layer, experts[piece], learns), slots[piece])

    def clear(self) -> None:
        self._cache.clear()
