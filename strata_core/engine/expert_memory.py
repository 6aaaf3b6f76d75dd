"""Allocates the memory of a file's routed experts on their own, and traces the programs that call them."""

from functools import cache

import numpy as np

from strata_core import ops
from strata_core.engine.array_layer import Work
from strata_core.engine.memory_plan import chunk_sizes, plan_memory
from strata_core.engine.placement import place_weights
from strata_core.engine.request import Request
from strata_core.engine.tracing import MAX_DECODE_TOKENS
from strata_core.experts.cache import ExpertCache
from strata_core.experts.runner import group_words
from strata_core.nn.moe import Experts
from strata_core.ops.graph import Graph
from strata_core.ops.tensor import Tensor
from strata_core.runtime.backend import Backend
from strata_core.runtime.queue import open_queues
from strata_core.runtime.self_check import build_and_check
from strata_core.weights.experts import ExpertSet

_USUAL_TOP_K = 8  # the arena is sized for at least this, since a caller may route in any way


class ExpertMemory:
    """The memory of `open_experts`. It loads no expert, so it also serves to plan for another machine."""

    def __init__(self, backend: Backend, experts: ExpertSet, request: Request) -> None:
        self._backend, self._hidden, memory = backend, experts.hidden, backend.memory
        self.top_k, self.max_top_k = max(experts.top_k, _USUAL_TOP_K), max(experts.count, _USUAL_TOP_K)
        self.decode_pairs = MAX_DECODE_TOKENS * self.max_top_k
        build_and_check(backend, experts.types)
        placement = place_weights(backend, request, experts.shards, experts.nbytes, experts.largest_tensor)
        self._layers = {number: Experts(experts, number, memory.place) for number in experts.layers}
        # A call's tensors are all alive at once, so the largest call of each kind of layer bounds the arena.
        kinds = {tuple(part.type for part in layer.parts): number for number, layer in experts.layers.items()}

        @cache
        def work_space(chunk: int) -> list[Tensor]:
            calls = (chunk, -(-self._max_pairs(chunk) // chunk), True), (MAX_DECODE_TOKENS, self.max_top_k, False)
            nbytes = max(self._trace(layer, *call).program.scratch_bytes for layer in kinds.values() for call in calls)
            words = group_words(experts.count, self.decode_pairs, self._max_pairs(chunk))
            return [Tensor((words,), np.int32), Tensor((nbytes,), np.uint8)]

        chunks, queues = chunk_sizes(backend, request, ops.MAX_TOKENS, self.top_k), open_queues(backend)
        self.plan, pools, host_cache = plan_memory(backend, experts, request, placement, chunks, work_space)
        self.groups, self._arena = work_space(self.plan.chunk)
        self.cache = ExpertCache(backend, experts, queues, pools, host_cache, preloads=False)
        self._work: dict[tuple[int, int, bool], Work] = {}

    def _max_pairs(self, chunk: int) -> int:
        return max(chunk * self.top_k, self.decode_pairs)

    def _trace(self, layer: int, max_tokens: int, top_k: int, is_prefill: bool) -> Work:
        graph = Graph(max_tokens, self._backend.settings, is_prefill, self._backend.has_tiles)
        x, weights = graph.empty(graph.tokens, self._hidden), graph.empty(graph.tokens, top_k)
        ids = graph.empty(graph.tokens, top_k, type=np.int32)
        y = graph.combine(self._layers[layer](x, ids, weights, in_model=False), graph.tokens, self._hidden)
        return Work.compile(graph, [x, ids, weights], [y])

    def work(self, layer: int, top_k: int, is_prefill: bool) -> Work:
        if (key := (layer, top_k, is_prefill)) not in self._work:
            chunk = min(self.plan.chunk, self._max_pairs(self.plan.chunk) // top_k) if is_prefill else MAX_DECODE_TOKENS
            self._work[key] = work = self._trace(layer, chunk, top_k, is_prefill)
            work.program.place(self._arena)
        return self._work[key]
