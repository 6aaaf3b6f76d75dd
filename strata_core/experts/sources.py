"""Where missed experts come from, and the operations that copy them into slots."""

import logging
import mmap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata_core import ops
from strata_core.experts.host_cache import HostCache
from strata_core.experts.plan import Indices
from strata_core.experts.pool import Pool
from strata_core.ops.tensor import Tensor
from strata_core.runtime.backend import Backend
from strata_core.runtime.command_list import HostCallback
from strata_core.runtime.memory import Memory, NoRoomError, host_view
from strata_core.runtime.queue import Queue
from strata_core.util.progress import progress
from strata_core.util.sizes import MIB, format_size
from strata_core.weights.experts import ExpertMatrices, ExpertSet
from strata_core.weights.gguf_file import FileTensor

_Fetch = ops.Fetch | ops.FetchThroughRing


class DecodeFetch(NamedTuple):
    """How a decode step gets one layer's misses."""

    listed: Tensor  # where the lookup lists them
    first: ops.Operation  # brings gate and up, or everything
    overlapped: ops.Misses  # what is left for the GEMV of gate and up to bring beside its arithmetic


def by_expert(tensor: Tensor, part: ExpertMatrices) -> Tensor:
    """Returns [experts, bytes] of gate, up or down, as a view of the bytes of the file's tensor or of a copy."""
    return tensor.view(part.tensor.shape[0], part.stride).columns(part.start, part.nbytes)


class Source(ABC):
    def __init__(self, backend: Backend, experts: ExpertSet, has_ring: bool) -> None:
        self._memory, self._experts, self._blocks = backend.memory, experts, backend.settings.integer("PULL_BLOCKS")
        self._words_shape = (1 + 2 * experts.count,)
        self.words = self._memory.empty(self._words_shape, np.int32, "cache records")  # as ops.Misses has them
        self.ring_threads = 0  # the most that fill the ring; 0 is all of STRATA_RING_THREADS
        if has_ring:
            self._ring = self._memory.allocate(backend.settings.integer("RING_MIB") * MIB, "the ring", pinned=True)
            self._ring_words = self._memory.empty(self._words_shape, np.int32, "the ring", pinned=True)

    def _fetch(self, pool: Pool, layer: int, sources: Sequence[Tensor], through_ring: bool) -> _Fetch:
        """Returns the operation that copies from `sources`, which have a row for each expert's gate, up and down."""
        parts = zip(sources, pool.slabs, self._experts.layers[layer].parts, strict=True)
        gate, up, down = (ops.Part(rows, rows.stride, slab, slab.stride, part.nbytes) for rows, slab, part in parts)
        misses = ops.Misses(self._ring_words if through_ring else self.words, (gate, up, down), self._blocks)
        return ops.FetchThroughRing(misses, self._ring, self._ring.nbytes) if through_ring else ops.Fetch(misses)

    def _submit(self, queue: Queue, fetch: _Fetch, rows: Indices, slots: Indices) -> None:
        words = np.empty(1 + 2 * len(slots), np.int32)
        words[0], words[1::2], words[2::2] = len(slots), rows, slots
        queue.send(fetch.misses.words, words)
        queue.submit(fetch if isinstance(fetch, ops.Fetch) else replace(fetch, threads=self.ring_threads))

    @abstractmethod
    def for_decode(self, pool: Pool, layer: int) -> DecodeFetch: ...

    @abstractmethod
    def bring(self, queue: Queue, pool: Pool, layer: int, experts: Indices, slots: Indices) -> None:
        """Queues the copies of experts that the host has chosen."""

    def refill(self, queue: Queue, pool: Pool, layer: int, experts: Indices, slots: Indices) -> None:
        """Does the same for residents whose slots a prefill has used."""
        self.bring(queue, pool, layer, experts, slots)

    def blocks_the_host(self, layer: int) -> bool:
        """Returns whether `bring` returns only when its copies are all but done."""
        return True

    def load(self) -> None:  # noqa: B027 - only some have anything to load
        """Does the slow part of getting ready, which a dry run leaves out."""

    def clear(self) -> None:  # noqa: B027 - only some have anything to forget
        """Forgets what a failure may have left half done."""


class RamSource(Source):
    """The device reads the file's mapping if it can, or else a pinned copy. Failing both, misses go through a ring."""

    def __init__(self, backend: Backend, experts: ExpertSet, will_miss: bool) -> None:
        """A cache that is filled at load, and has a slot for every expert, will not miss, and is not worth a copy."""
        memory, self._threads = backend.memory, backend.settings.integer("RING_THREADS")
        tensors = dict.fromkeys(part.tensor for layer in experts.layers.values() for part in layer.parts)
        self._on_device = {tensor: memory.map(tensor) for tensor in tensors}
        self._unmapped = [tensor for tensor in tensors if not self._on_device[tensor]] if will_miss else []
        self._copies = _pinned_copies(memory, self._unmapped) if memory.may_register else {}
        self._on_device |= {tensor: Tensor.of(copy) for tensor, copy in self._copies.items()}
        self.uses_ring = not all(self._on_device.values())
        self._refills_directly = backend.settings.flag("REFILL_PARTS")
        self._fetches: dict[int, _Fetch] = {}  # by layer
        super().__init__(backend, experts, has_ring=self.uses_ring or not self._refills_directly)
        if self._unmapped and memory.may_register:
            size = format_size(sum(tensor.nbytes for tensor in self._unmapped))
            cannot = f"the device cannot read {self._unmapped[0].shard.path.name!r} in place"
            if self._copies:
                logging.getLogger("strata").info(f"{cannot}, so {size} of experts are copied to pinned memory")
            else:
                logging.getLogger("strata").warning(f"{cannot}, nor pin {size}: misses go through a pinned ring")

    def load(self) -> None:
        """Fills the pinned copies. For the ring it faults the mapping in, or each first miss would wait for that."""
        nbytes = sum(tensor.nbytes for tensor in self._unmapped)
        if self._copies or 0 < nbytes <= self._memory.pinnable:
            with progress("reading experts", nbytes, "B") as bar, ThreadPoolExecutor(self._threads) as pool:
                for tensor in pool.map(self._load_tensor, self._unmapped):
                    bar.update(tensor.nbytes)

    def _load_tensor(self, tensor: FileTensor) -> FileTensor:
        if tensor in self._copies:
            np.copyto(self._copies[tensor], tensor.data)
        else:
            tensor.data.reshape(-1)[:: mmap.PAGESIZE].max()
        return tensor

    def on_host(self, layer: int) -> list[Tensor]:
        """Returns gate, up and down for the CPU: from any pinned copy, so that the system can drop the file's pages."""
        parts = self._experts.layers[layer].parts
        return [by_expert(Tensor.of(self._copies.get(part.tensor, part.tensor.data)), part) for part in parts]

    def _layer_fetch(self, pool: Pool, layer: int) -> _Fetch:
        if layer not in self._fetches:
            parts, through_ring = self._experts.layers[layer].parts, self.blocks_the_host(layer)
            sources = self.on_host(layer) if through_ring else [by_expert(self._on_device[p.tensor], p) for p in parts]
            self._fetches[layer] = self._fetch(pool, layer, sources, through_ring)
        return self._fetches[layer]

    def for_decode(self, pool: Pool, layer: int) -> DecodeFetch:
        fetch = self._layer_fetch(pool, layer)
        misses, none = fetch.misses, ops.Part()
        if isinstance(fetch, ops.FetchThroughRing):
            return DecodeFetch(misses.words, fetch, ops.Misses())
        # PCIe, not the arithmetic, sets the pace, so the GEMV of gate and up hides behind down's copy.
        gate, up, down = misses.parts
        first = ops.Fetch(replace(misses, parts=(gate, up, none)))
        return DecodeFetch(misses.words, first, replace(misses, parts=(none, none, down)))

    def bring(self, queue: Queue, pool: Pool, layer: int, experts: Indices, slots: Indices) -> None:
        self._submit(queue, self._layer_fetch(pool, layer), experts, slots)

    def refill(self, queue: Queue, pool: Pool, layer: int, experts: Indices, slots: Indices) -> None:
        if self._refills_directly:
            self.bring(queue, pool, layer, experts, slots)
        else:
            self._submit(queue, self._fetch(pool, layer, self.on_host(layer), through_ring=True), experts, slots)

    def blocks_the_host(self, layer: int) -> bool:
        return not all(self._on_device[part.tensor] for part in self._experts.layers[layer].parts)


def _pinned_copies(memory: Memory, tensors: list[FileTensor]) -> dict[FileTensor, NDArray[np.uint8]]:
    """Returns pinned memory, not yet filled, for all of these tensors or for none of them."""
    if not tensors or sum(tensor.nbytes for tensor in tensors) > memory.pinnable:
        return {}
    try:
        with memory.pinning_weights(), memory.all_or_nothing():
            return {t: memory.allocate_pinned(t.data.shape, np.uint8, "a copy of the experts") for t in tensors}
    except NoRoomError:
        return {}


class DiskSource(Source):
    """Misses come from the disk, through the host cache. The device never reads the mapping."""

    def __init__(self, backend: Backend, experts: ExpertSet, host_cache: HostCache, queue: Queue) -> None:
        super().__init__(backend, experts, has_ring=not host_cache.is_pinned)
        self._cache, self._queue = host_cache, queue
        self._listed = self._memory.empty(self._words_shape, np.int32, "cache records", pinned=True)
        self._listed_words = host_view(self._listed)

    def for_decode(self, pool: Pool, layer: int) -> DecodeFetch:
        return DecodeFetch(self._listed, HostCallback(partial(self._bring_listed, pool, layer)), ops.Misses())

    def _bring_listed(self, pool: Pool, layer: int) -> None:
        experts, slots = self._listed_words[1 : 1 + 2 * self._listed_words[0]].reshape(-1, 2).T
        self.bring(self._queue, pool, layer, experts, slots, learns=True)

    def bring(
        self, queue: Queue, pool: Pool, layer: int, experts: Indices, slots: Indices, learns: bool = False
    ) -> None:
        host = self._cache.pools[layer]
        fetch = self._fetch(pool, layer, list(map(Tensor.of, host.slabs)), through_ring=not self._cache.is_pinned)
        for first in range(0, len(experts), host.plan.slots):
            piece = slice(first, first + host.plan.slots)
            queue.synchronise()
            self._submit(queue, fetch, self._cache.fetch(layer, experts[piece], learns), slots[piece])

    def clear(self) -> None:
        self._cache.clear()
