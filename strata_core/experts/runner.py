"""The routed experts of every layer, computed from the cache's slabs."""

import logging
from collections.abc import Callable, Generator, Hashable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np

from strata_core import ops
from strata_core.engine.memory_plan import Planner
from strata_core.engine.placement import Placement
from strata_core.engine.request import Request
from strata_core.experts.cache import ExpertCache, Pass
from strata_core.experts.history import History
from strata_core.experts.offload import MAX_PREFILL_TOKENS, CpuOffload, open_offload
from strata_core.experts.pool import Routing
from strata_core.runtime.backend import Backend
from strata_core.runtime.command_list import CommandCache, HostCallback, Join
from strata_core.runtime.geometry import tile_capacity
from strata_core.runtime.matmul import allocate_inputs, products
from strata_core.runtime.overlay import Overlay
from strata_core.runtime.timing import timed
from strata_core.util.errors import BackendError, ModelFileError
from strata_core.weights.experts import ExpertSet

Operations = Callable[..., Iterable[ops.Operation]]


class LostStepError(BackendError):
    """A step's results are void, and it has spoilt the state from which it could have been run again."""


def _groups(words: int, experts: int, pairs: int, capacity: int) -> ops.Groups:
    return ops.Groups(words, capacity, stride=max(ops.GROUP_WORDS, 2 + capacity)).bounded(experts, pairs)


class RoutedExperts:
    """The caller fills `ids` and `weights`, [tokens, top_k], with up to `max_pairs` in all."""

    def __init__(self, backend: Backend, experts: ExpertSet, top_k: int, most_choices: int) -> None:
        """Work space is made for `top_k` choices for each token of a prompt, and `most_choices` in a window."""
        if experts.count > ops.MAX_EXPERTS:
            raise ModelFileError(f"a layer has {experts.count} experts, and at most {ops.MAX_EXPERTS} are supported")
        self._backend, self._experts, self._history = backend, experts, History()
        self._share: CpuOffload | None = None
        self.steps_can_repeat = True  # running a step twice leaves what running it once does
        self._top_k, self._window_pairs = top_k, ops.MAX_GEMV_TOKENS * most_choices
        self._biases = {
            number: [
                0 if b is None else backend.memory.place(b, "biases") for b in (layer.inner_biases, layer.down_biases)
            ]
            for number, layer in experts.layers.items()
        }
        self.guesses = backend.memory.allocate(4 * self._window_pairs, "cache records")  # ids, for `read_ahead`

    def allocate(
        self, request: Request, placement: Placement, most_tokens: int, take_work_space: Callable[[int], None]
    ) -> None:
        """Comes last, so that the plan sees what is really left. `take_work_space` takes the caller's for a chunk."""

        def take_all_work_space(chunk: int) -> None:
            self._take_work_space(chunk)
            take_work_space(chunk)

        planner = Planner(self._backend, self._experts, request, placement)
        self.plan = planner.allocate(most_tokens, self._top_k, take_all_work_space)
        self.cache = ExpertCache(self._backend, self._experts, planner)

    def _take_work_space(self, chunk: int) -> None:
        memory, experts, window_pairs = self._backend.memory, self._experts, self._window_pairs
        self.max_pairs = pairs = max(chunk * self._top_k, window_pairs)
        self.ids, self.weights = (memory.allocate(4 * pairs, "work space") for _ in range(2))
        self.overlay = Overlay(memory)  # it starts here, since these are a model's largest buffers
        take = self.overlay.for_a_layer()
        self._inner, self._outputs = (take(4 * pairs * width) for width in (2 * experts.width, experts.hidden))
        self._hidden = allocate_inputs(self._backend, pairs, window_pairs, experts.width, experts.types, take)
        shapes = (
            (window_pairs, 1),
            *((pairs, most) for most in (ops.MAX_GEMV_TOKENS, ops.SHORT_TILE_TOKENS, ops.TILE_TOKENS)),
        )
        words = max(groups.limit * groups.stride for groups in (_groups(0, experts.count, *shape) for shape in shapes))
        self._groups = memory.place(np.zeros(1 + words, np.int32), "work space")

    def announce(self) -> None:
        first, *others = self.plan.lines()
        for line in f"{self._backend.plugin.name} on {self._backend.device.name}: {first}", *others:
            logging.getLogger("strata").info(line)

    def start(self, history: History, loads_all: bool = False) -> None:
        """Before any step. With `loads_all`, a cache that has room for every expert is filled at once."""
        self._history, experts, tokens = history, self._experts, min(self.plan.chunk, MAX_PREFILL_TOKENS)
        pairs = max(tokens * self._top_k, self._window_pairs)
        results = ops.Results(self._inner, self._outputs, pairs, experts.width, experts.hidden)
        self.cache.load_source()
        self._share = open_offload(self._backend, experts, self.cache, tokens, results)
        if loads_all and self.plan.cache.is_complete:
            self.cache.load_all()
        elif history.ranking:
            self.cache.warm(history.ranking)

    def run(self, steps: CommandCache, operations: Operations, tokens: int, is_prefill: bool, *shape: Hashable) -> None:
        """Runs `operations(tokens, is_prefill, *shape)`, which call this layer, as a recorded step if it can."""
        cache, offload, is_timed = self.cache, self._share, self._backend.settings.flag("PREFILL_TIMING")
        shape = tokens, is_prefill, *shape
        with cache.changing():
            if is_prefill and (is_timed or not cache.is_fixed):
                with (
                    timed(f"prompt of {tokens:,} tokens", cache.main, cache.link) if is_timed else nullcontext(),
                    offload.prefill(tokens) if offload else nullcontext(),
                ):
                    cache.main.run(operations(*shape))
                return

            cache.end_loans()
            if offload:
                with offload.decode((id(steps), shape)) as offloads:
                    steps.get(operations, *shape, variant=offloads).run(cache.post_counts)
                if not (offloads and offload.timed_out):
                    return
                if not self.steps_can_repeat:
                    raise LostStepError(
                        "the CPU stalled in its share of a step, which was lost; STRATA_CPU_SHARE=0 avoids it"
                    )
            steps.get(operations, *shape).run()

    def _record(self, layer: int, shape: tuple[int, int], is_prefill: bool) -> None:
        if recording := self._history.recording:
            memory = self._backend.memory
            recording.add(
                layer, memory.download(self.ids, shape, np.int32), memory.download(self.weights, shape), is_prefill
            )

    def _passes(self, routing: Routing, x: ops.Activations) -> list[Pass]:
        passes = list(self.cache.window_passes(routing))
        if self._share and self._share.is_on and len(passes) == 1:
            passes = [self._share.split(passes[0], routing, x)]
        return [replace(work, fetch=[Join(), *work.fetch]) for work in passes]  # the last layer's pull may go on

    def __call__(
        self,
        layer: int,
        x: ops.Activations,
        tokens: int,
        top_k: int,
        *,
        is_prefill: bool,
        on_its_own: bool = False,
        has_guesses: bool = False,
    ) -> Generator[ops.Operation, None, ops.WeightedSum]:
        """Yields the operations, and returns the sum that is still to be taken.

        `on_its_own` allows ids of -1, and layers in any order. With `has_guesses`, `guesses` holds the next layer's.
        """
        tensors, (inner_biases, down_biases) = self._experts.layers[layer], self._biases[layer]
        types = [part.type for part in tensors.parts]
        pairs, hidden = tokens * top_k, self._hidden.of(is_prefill)
        settings = self._backend.settings
        capacity = (
            tile_capacity(pairs, self._experts.count, settings) if x.rounded else min(tokens, ops.MAX_GEMV_TOKENS)
        )
        routing = Routing(layer, self.ids, tokens, pairs, _groups(self._groups, self._experts.count, pairs, capacity))
        gate, up, down = zip(types, self.cache.matrices(layer), strict=True)
        ids = self.ids if on_its_own or inner_biases else 0
        activation = ops.Activation[tensors.activation], tensors.limit, self.ids if is_prefill else ids, inner_biases

        if self._history.recording:
            yield HostCallback(partial(self._record, layer, (tokens, top_k), is_prefill))
        share = self._share if is_prefill and self._share and self._share.takes_prefill(routing, x) else None
        if share:
            yield share.post_inputs(routing, x)
        taker = partial(share.submit, routing) if share else None
        for work in (
            self.cache.prompt_passes(routing, not on_its_own, taker) if is_prefill else self._passes(routing, x)
        ):
            yield from work.fetch
            if has_guesses:
                yield HostCallback(partial(self.cache.read_ahead, layer + 1, self.guesses, pairs))
                has_guesses = False
            yield from products(
                self._backend,
                [gate, up],
                x,
                self._inner,
                groups=work.groups,
                pairs_per_input=top_k,
                meanwhile=work.meanwhile,
                settled=False,
            )
            yield from work.collect
            yield ops.Activate(self._inner, hidden, pairs, *activation, work.wave)
            yield from products(self._backend, [down], hidden, self._outputs, groups=work.groups)
        if share:
            yield from share.wait(routing)
        return ops.WeightedSum(self._outputs, top_k, weights=self.weights, experts=ids, biases=down_biases)
