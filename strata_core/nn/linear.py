"""A linear layer over weights in their GGUF blocks."""

from strata_core import ops
from strata_core.nn.weights import Weights
from strata_core.ops.composite import MatMul
from strata_core.ops.graph import graph_of
from strata_core.ops.tensor import NULL, Tensor


class Linear:
    """Computes x · weightsᵀ + bias. Up to three matrices share the input, and their outputs lie side by side."""

    def __init__(self, *weights: Tensor, bias: Tensor = NULL) -> None:
        self._weights, self._bias = weights, bias
        self.types = [weight.quant_type for weight in weights]
        self.width = sum(int(weight.rows) for weight in weights)

    def __call__(self, x: Tensor, out: Tensor = NULL) -> Tensor:
        graph = graph_of(x)
        operand, out = graph.operand(x, self.types), out or graph.empty(x.rows, self.width)
        graph.emit(MatMul(self._weights, operand, out))
        return graph.combine(ops.WeightedSum(out, 1, biases=self._bias), x.rows, self.width) if self._bias else out


def output_head(weights: Weights) -> Linear:
    """Returns the projection to the logits, which is tied to the embedding if the file has no matrix for it."""
    vocabulary = weights.stored("token_embd.weight").shape[0]
    return Linear(weights.matrix("output" if "output.weight" in weights else "token_embd", vocabulary, weights.hidden))
