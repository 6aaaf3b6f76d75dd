"""The second half of each block: a router, the routed experts, and perhaps one expert that all tokens share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from strata_core import ops
from strata_core.experts.runner import RoutedExperts
from strata_core.nn.step import Batch, Block, Family
from strata_core.nn.weights import DenseWeights, Weight, address_of
from strata_core.runtime.backend import Backend
from strata_core.util.errors import file_error
from strata_core.weights.experts import find_experts


@dataclass(frozen=True)
class _SharedExpert:
    gate_and_up: list[Weight]
    down: Weight
    weight: Weight  # one row: how much a token takes of it


class Mixture(Family):
    def __init__(
        self, weights: DenseWeights, layers: range, *, has_biases: bool = False, is_shared: bool = False
    ) -> None:
        file, found = weights.file, find_experts(weights.file)
        self._hidden = hidden = file.integer("{arch}.embedding_length")
        file.integer("{arch}.expert_used_count")  # optional for experts on their own, but not here
        if (
            found.hidden != hidden
            or list(found.layers) != list(range(len(found.layers)))
            or len(found.layers) < len(layers)
        ):
            raise file_error(file.path, f"does not have experts of width {hidden} in just its {len(layers)} layers")
        if (count := file.integer("{arch}.expert_count", found.count)) != found.count:
            raise file_error(file.path, f"has an expert_count of {count}, but its tensors hold {found.count}")
        names = frozenset(name for name in found.tensor_names if int(name.split(".")[1]) in layers)
        self.experts = replace(found, layers={n: found.layers[n] for n in layers}, tensor_names=names)
        self._routers = [weights.matrix(f"blk.{n}.ffn_gate_inp.weight", count, hidden) for n in layers]
        self._biases = [weights.vector(f"blk.{n}.ffn_gate_inp.bias", count) if has_biases else None for n in layers]
        self._shared_width = file.integer("{arch}.expert_shared_feed_forward_length") if is_shared else 0
        self._shared = [self._read_shared(weights, f"blk.{n}.ffn") for n in layers if is_shared]

    def _read_shared(self, weights: DenseWeights, prefix: str) -> _SharedExpert:
        hidden, width = self._hidden, self._shared_width
        return _SharedExpert(
            [weights.matrix(f"{prefix}_{name}_shexp.weight", width, hidden) for name in ("gate", "up")],
            weights.matrix(f"{prefix}_down_shexp.weight", hidden, width),
            weights.keep_floats(weights.floats(f"{prefix}_gate_inp_shexp.weight", hidden)[None]),
        )

    def allocate(self, backend: Backend, context: int) -> None:
        """The caller has `routed` allocate, after everything else."""
        super().allocate(backend, context)
        self.routed = RoutedExperts(backend, self.experts, self.experts.top_k, self.experts.top_k)

    def take_work_space(self, chunk: int) -> None:
        self._logits = self._floats(chunk, self.experts.count)
        if self._shared:
            widths = 2 * self._shared_width, self._hidden, 1
            self._inner, self._shared_out, self._shared_gates = (self._floats(chunk, width) for width in widths)
            self._activated = self._inputs(chunk, self._shared_width, [shared.down for shared in self._shared])

    def _route(self, layer: int, x: ops.Activations, batch: Batch, ids: int) -> Iterator[ops.Operation]:
        experts, biases = self.experts, address_of(self._biases[layer])
        yield from self._project([self._routers[layer]], x, self._logits, batch)
        yield ops.TopK(self._logits, ids, self.routed.weights, batch.tokens, experts.count, experts.top_k, biases)

    def _share(self, shared: _SharedExpert, x: ops.Activations, batch: Batch) -> Iterator[ops.Operation]:
        activated = self._activated.of(batch.is_prefill)
        yield from self._project([shared.weight], x, self._shared_gates, batch)
        yield from self._project(shared.gate_and_up, x, self._inner, batch)
        yield ops.Activate(self._inner, activated, batch.tokens, ops.Activation.SWIGLU)
        yield from self._project([shared.down], activated, self._shared_out, batch)

    def __call__(self, layer: int, x: ops.Activations, batch: Batch) -> Block:
        routed = self.routed
        # The residual changes little from layer to layer, so the next router makes a fair guess from this input.
        guesses = routed.cache.can_read_ahead and not batch.is_prefill and layer + 1 < len(self._routers)
        if guesses:
            yield from self._route(layer + 1, x, batch, routed.guesses)
        yield from self._route(layer, x, batch, routed.ids)
        terms = yield from routed(
            layer, x, batch.tokens, self.experts.top_k, is_prefill=batch.is_prefill, has_guesses=guesses
        )
        if not self._shared:
            return terms
        yield from self._share(self._shared[layer], x, batch)
        return replace(terms, shared=self._shared_out, shared_gates=self._shared_gates)
