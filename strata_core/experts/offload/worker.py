"""The CPU's side of offloading: its jobs, their thread, and the pinned memory that it shares with the GPU."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from strata_core import ops
from strata_core.experts.plan import Indices
from strata_core.experts.sources import RamSource
from strata_core.runtime.matmul import allocate_activations, products
from strata_core.runtime.memory import Memory
from strata_core.runtime.registry import open_host
from strata_core.weights.experts import ExpertSet


class CpuWorker:
    def __init__(self, device: Memory, experts: ExpertSet, source: RamSource, tokens: int, pairs: int) -> None:
        """A job has up to this many tokens and pairs. Everything here ends with the `device`'s memory."""
        self._experts, self._source, self._jobs = experts, source, dict[tuple[object, ...], int]()
        self._host = host = open_host()
        device.before_release(host.close)
        host.prepare(experts.types)
        self.threads = host.settings.integer("THREADS") or host.device.cores

        def pinned(count: int, dtype: type = np.float32) -> Any:
            return device.allocate_pinned((count,), dtype, "the CPU's share")

        self.bell, self._summary = pinned(ops.Bell.BELL_WORDS, np.uint32), pinned(ops.Summary.SUMMARY_WORDS, np.int32)
        self.bell[:] = 0
        self._ids = pinned(2 * pairs, np.int32).reshape(2, pairs)
        self.posted = ops.OffloadJob(*(array.ctypes.data for array in (self._summary, *self._ids)))
        sizes = tokens * experts.hidden, pairs * 2 * experts.width, pairs * experts.hidden
        self.inputs, inner, outputs = (pinned(size).ctypes.data for size in sizes)
        self.results = ops.Results(inner, outputs, pairs, experts.width, experts.hidden)

        self._x = allocate_activations(host.memory, tokens, experts.hidden)
        self._hidden = allocate_activations(host.memory, pairs, experts.width)
        self._groups = ops.Groups(
            host.memory.allocate(4 * (1 + pairs * ops.GROUP_WORDS), "work space"), ops.MAX_GEMV_TOKENS
        )
        self.doorbell = host.binding.Doorbell(self.bell.ctypes.data, self.posted.summary)
        device.before_release(self.doorbell.stop)

    def post_whole(self, ids: Indices) -> None:
        """As a device would: each pair's expert, or -1, with none cut."""
        self._summary[:], self._ids[:] = 0, -1
        self._ids[:, : len(ids)] = ids

    def job(self, layer: int, tokens: int, top_k: int, stage: ops.StageMisses | None = None) -> int:
        """Returns the number of the job that computes what is posted, after any staging. None may be under way."""
        if (key := (layer, tokens, top_k, stage is None)) not in self._jobs:
            compute = self._host.record_compiled(self._operations(layer, tokens, top_k))
            self._jobs[key] = self.doorbell.add(compute, stage and self._host.record_compiled([stage]))
        return self._jobs[key]

    def _operations(self, layer: int, tokens: int, top_k: int) -> Iterator[ops.Operation]:
        tensors, pairs, count, posted = self._experts.layers[layer], tokens * top_k, self._experts.count, self.posted
        places = zip(tensors.parts, self._source.host_places(layer), strict=True)
        gate, up, down = ((part.type, ops.Matrix(*place, part.rows)) for part, place in places)
        groups, biases = self._groups.bounded(count, pairs), tensors.inner_biases
        activation = ops.Activation[tensors.activation], tensors.limit
        inner, outputs = self.results.inner, self.results.outputs
        yield ops.Activate(self.inputs, self._x, tokens)
        yield ops.SortByExpert(posted.begun, pairs, count, ops.Wave(), groups)
        for product in products(self._host, [gate, up], self._x, inner, groups=groups, pairs_per_input=top_k):
            yield replace(product, cut=posted.summary)  # type: ignore[type-var]
        yield ops.Activate(
            inner, self._hidden, pairs, *activation, posted.whole, 0 if biases is None else biases.ctypes.data
        )
        yield ops.SortByExpert(posted.whole, pairs, count, ops.Wave(), groups)
        yield from products(self._host, [down], self._hidden, outputs, groups=groups)
