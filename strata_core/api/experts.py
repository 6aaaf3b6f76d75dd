"""`open_experts`: a file's routed experts behind the expert cache, without the rest of the model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from strata_core.engine.array_layer import KEPT_CALLS, ArrayLayer, Work
from strata_core.engine.executor import Executor
from strata_core.engine.expert_memory import ExpertMemory
from strata_core.engine.request import Request, parse_request
from strata_core.engine.tracing import MAX_DECODE_TOKENS
from strata_core.experts.profiles.history import History, PathName, open_history
from strata_core.experts.runner import ExpertRunner
from strata_core.experts.stats import CacheStats
from strata_core.runtime.arrays import Shape
from strata_core.runtime.backend import Backend
from strata_core.runtime.registry import open_backend
from strata_core.util.checks import check_shape, checked_integer
from strata_core.util.errors import InputError
from strata_core.weights.experts import ExpertSet, find_experts
from strata_core.weights.hub import open_model
from strata_core.weights.shards import FileWatch

_NO_HISTORY = History()


class Experts(ArrayLayer):
    """The routed experts of every layer, which `open_experts` returns."""

    _ARRAYS = ("x", "fiu"), ("expert_ids", "iu"), ("weights", "fiu")

    def __init__(self, backend: Backend, experts: ExpertSet, request: Request, history: History = _NO_HISTORY) -> None:
        super().__init__(backend)
        with self._opening():
            self._at_close.callback(history.close)
            self._experts, self._routed_among = experts, experts.count
            self._files = FileWatch(part.tensor.shard for layer in experts.layers.values() for part in layer.parts)
            self._memory = memory = ExpertMemory(backend, experts, request)
            sizes = memory.plan.chunk, memory.top_k, memory.decode_pairs
            runner = ExpertRunner(backend, memory.cache, memory.groups, history, *sizes)
            self._executor = Executor(backend, KEPT_CALLS, memory.cache.queues, runner)

    @property
    def layers(self) -> tuple[int, ...]:
        """The numbers of the layers that have routed experts. A model's first layers may be dense."""
        with self._in_use():
            return tuple(self._experts.layers)

    @property
    def num_experts(self) -> int:
        """The number of experts in each layer."""
        with self._in_use():
            return self._experts.count

    @property
    def top_k(self) -> int:
        """The number of experts to which the model routes a token."""
        with self._in_use():
            return self._experts.top_k

    @property
    def hidden(self) -> int:
        """The width of a token's input and output."""
        with self._in_use():
            return self._experts.hidden

    def __repr__(self) -> str:
        with self._lock:
            if self._is_closed:
                return "<Experts, closed>"
            sizes = f"num_experts={self.num_experts}, top_k={self.top_k}, hidden={self.hidden}"
            return f"<Experts of {len(self.layers)} layers from {self.layers[0]} to {self.layers[-1]}: {sizes}>"

    @property
    def stats(self) -> CacheStats:
        """The expert cache's totals so far."""
        with self._in_use():
            return self._memory.cache.stats

    def _work(self, layer: int, shapes: Sequence[Shape]) -> Work:
        experts, (x, ids, weights) = self._experts, shapes
        if checked_integer(layer, "layer", min(experts.layers), max(experts.layers)) not in experts.layers:
            raise InputError(f"layer {layer} has no routed experts")
        check_shape(x, "x", (None, experts.hidden))
        check_shape(ids, "expert_ids", (x[0], None))
        check_shape(weights, "weights", ids)
        tokens, top_k = ids
        if not (tokens and top_k):
            return replace(self._memory.work(layer, 1, is_prefill=False), is_zero=True)
        checked_integer(top_k, "the number of experts for a token", 1, self._memory.max_top_k)
        return self._memory.work(layer, top_k, is_prefill=tokens > MAX_DECODE_TOKENS)

    def __call__(self, layer: int, x: Any, expert_ids: Any, weights: Any) -> Any:
        """Returns, for each token, the sum of its experts' outputs times their weights. An id of -1 adds nothing.

        [tokens, hidden], [tokens, k], [tokens, k] -> float32 [tokens, hidden], in the kind of array that `x` is.
        More than 8 tokens count as a prefill.
        """
        if type(layer) is not int:  # True and 1.0 would find the call that was prepared for 1
            with self._in_use():
                layer = checked_integer(layer, "layer", min(self._experts.layers), max(self._experts.layers))
        self._files.check()
        return self._call(layer, x, expert_ids, weights)[0]


def open_experts(
    path: PathName,
    backend: str = "auto",
    expert_cache: str | int = "auto",
    *,
    device: int | None = None,
    prefill: str | int = "auto",
    ssd_streaming: bool | None = None,
    host_cache: str | int = "auto",
    warm_from: PathName | None = None,
    expert_profile: PathName | None = None,
) -> Experts:
    """Open the routed experts of a GGUF file of any architecture. The options are those of `load`."""
    request = parse_request(expert_cache, prefill, ssd_streaming, host_cache)
    with open_model(path) as file:
        experts = find_experts(file)
    history = open_history(file, experts, warm_from, expert_profile)
    opened = Experts(open_backend(backend, device), experts, request, history)
    opened._memory.plan.announce(opened._backend)
    return opened
