"""Layers that look across a model's depth: attention residuals, and the gates between a looped model's passes."""

from collections.abc import Sequence

from strata_core import ops
from strata_core.nn.linear import Linear
from strata_core.nn.norm import plain_norm
from strata_core.nn.weights import Weights
from strata_core.ops.graph import graph_of
from strata_core.ops.tensor import NULL, Tensor

_EPSILON = 1e-6  # of the states' norms, whatever the model's others have


class DepthAttention:
    """Attention residuals: each of some learnt queries takes a softmax mix of a token's earlier hidden states."""

    def __init__(self, weights: Weights, name: str, queries: int = 1) -> None:
        shape = (queries, weights.hidden) if queries > 1 else (weights.hidden,)
        rows = weights.floats(f"{name}.weight", *shape).reshape(queries, -1)
        self._queries = [weights.constant(row) for row in rows]

    def __call__(self, states: Sequence[Tensor]) -> list[Tensor]:
        """Returns a mix for each query."""
        assert all(state.stride == state.width for state in states)
        graph, tokens, width = graph_of(states[0]), states[0].rows, states[0].width
        padded = (*states, *[NULL] * (ops.MAX_DEPTH_STATES - len(states)))
        mixes = [graph.empty(tokens, width) for _ in self._queries]
        for query, mix in zip(self._queries, mixes, strict=True):
            graph.emit(ops.DepthAttention(padded, len(states), query, _EPSILON, mix, tokens, width))  # type: ignore[arg-type]
        return mixes


class MessageGate:
    """Blends a message from the pass before into x, by two gates of low rank that read both."""

    def __init__(self, weights: Weights, name: str) -> None:
        rank, hidden, self._epsilon = weights.file.integer("{arch}.loop.gate_rank"), weights.hidden, weights.epsilon
        self.down = Linear(weights.matrix(f"{name}_down", rank, 2 * hidden))
        self.up = Linear(*(weights.matrix(f"{name}_{gate}", hidden, rank) for gate in ("forget", "gain")))

    def __call__(self, x: Tensor, message: Tensor) -> Tensor:
        graph, width = graph_of(x), x.width
        both, out = graph.empty(x.rows, 2 * width), graph.empty(x.rows, width)
        plain_norm(x, self._epsilon, out=both.columns(0, width))
        plain_norm(message, self._epsilon, out=both.columns(width))
        graph.emit(ops.GatedBlend(x, message, self.up(self.down(both)), out, x.rows, width))
        return out
