"""A file's routed experts behind the cache, on their own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

from strata_core.engine.array_layer import ArrayLayer, Work
from strata_core.engine.handle import check_shape, checked_integer
from strata_core.engine.placement import place_weights
from strata_core.engine.request import Request, parse_request
from strata_core.experts.history import History, PathName, open_history
from strata_core.experts.runner import RoutedExperts
from strata_core.experts.stats import CacheStats
from strata_core.ops import MAX_GEMV_TOKENS, MAX_TOKENS, Activate, Combine, Operation
from strata_core.runtime.arrays import Shape
from strata_core.runtime.backend import Backend
from strata_core.runtime.matmul import allocate_inputs
from strata_core.runtime.registry import open_backend
from strata_core.util.errors import InputError
from strata_core.weights.experts import ExpertSet, find_experts
from strata_core.weights.gguf_file import ModelFile

_USUAL_TOP_K = 8  # work space is made for at least this, since a caller may route in any way


class Experts(ArrayLayer):
    """What `open_experts` returns."""

    _ARRAYS = ("x", "fiu"), ("expert_ids", "iu"), ("weights", "fiu")

    def __init__(self, backend: Backend, experts: ExpertSet, request: Request) -> None:
        """Allocates all that it needs."""
        super().__init__(backend)
        with self._opening():
            backend.prepare(experts.types)
            self._experts, self._most_choices = experts, max(experts.count, _USUAL_TOP_K)
            self._routed_among = experts.count
            placement = place_weights(backend, request, experts.shards, experts.nbytes, experts.largest_tensor)
            self._routed = RoutedExperts(backend, experts, max(experts.top_k, _USUAL_TOP_K), self._most_choices)
            self._routed.allocate(request, placement, MAX_TOKENS, self._take_work_space)

    def _take_work_space(self, chunk: int) -> None:
        backend, hidden = self._backend, self._experts.hidden
        self._input, self._output = (backend.memory.allocate(4 * chunk * hidden, "work space") for _ in range(2))
        self._activations = allocate_inputs(backend, chunk, MAX_GEMV_TOKENS, hidden, self._experts.types)

    def _start(self, history: History) -> Self:
        with self._opening():
            self._at_close.callback(history.close)
            self._routed.announce()
            self._routed.start(history)
        return self

    @property
    def stats(self) -> CacheStats:
        """The totals so far."""
        with self._in_use():
            return self._routed.cache.stats

    def _operations(self, tokens: int, is_prefill: bool, layer: int, top_k: int) -> Iterator[Operation]:
        x = self._activations.of(is_prefill)
        yield Activate(self._input, x, tokens)
        x = replace(x, values=x.values or self._input)  # for the CPU's share, which needs whole blocks
        terms = yield from self._routed(layer, x, tokens, top_k, is_prefill=is_prefill, on_its_own=True)
        yield Combine(terms, self._output, tokens, self._experts.hidden)

    def _work(self, layer: int, shapes: Sequence[Shape]) -> Work:
        experts, routed, (x, ids, weights) = self._experts, self._routed, shapes
        if checked_integer(layer, "layer", min(experts.layers), max(experts.layers)) not in experts.layers:
            raise InputError(f"layer {layer} has no routed experts")
        check_shape(x, "x", (None, experts.hidden))
        check_shape(ids, "expert_ids", (x[0], None))
        check_shape(weights, "weights", ids)
        (tokens, top_k), chunk = ids, 0
        if tokens and top_k:
            checked_integer(top_k, "the number of experts for a token", 1, self._most_choices)
            chunk = min(routed.plan.chunk, routed.max_pairs // top_k)
        is_prefill = tokens > MAX_GEMV_TOKENS
        return Work(
            [self._input, routed.ids, routed.weights],
            [(self._output, (experts.hidden,))],
            chunk,
            (is_prefill, layer, top_k),
            is_recorded=not is_prefill or routed.cache.is_fixed,
        )

    def _run(self, tokens: int, *variant: Any) -> None:
        self._routed.run(self._steps, self._operations, tokens, *variant)

    def _settle(self) -> None:
        with self._routed.cache.changing():
            self._routed.cache.end_loans()

    def __call__(self, layer: int, x: Any, expert_ids: Any, weights: Any) -> Any:
        """For each token, the sum of its experts' outputs times their weights. An id of -1 adds nothing.

        [tokens, hidden], [tokens, k], [tokens, k] -> float32 [tokens, hidden], in the kind of array that `x` is.
        More than 8 tokens count as a prompt.
        """
        if type(layer) is not int:  # True and 1.0 would find the call that was prepared for 1
            with self._in_use():
                layer = checked_integer(layer, "layer", min(self._experts.layers), max(self._experts.layers))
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
    with ModelFile(path) as file:
        experts = find_experts(file)
    history = open_history(file, experts, warm_from, expert_profile)
    return Experts(open_backend(backend, device), experts, request)._start(history)
