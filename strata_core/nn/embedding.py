"""The token embedding."""

import numpy as np

from strata_core.nn.step import Step, TableLookup
from strata_core.nn.weights import Weights
from strata_core.ops.tensor import Tensor


class Embedding:
    def __init__(self, weights: Weights, scale: float = 1.0) -> None:
        self.vocabulary, self._scale = weights.stored("token_embd.weight").shape[0], scale
        table = weights.stored("token_embd.weight", (self.vocabulary, weights.hidden))
        self.lookup = TableLookup(table, 1, lambda ids, first: np.array(ids[first:]))

    def __call__(self, step: Step) -> Tensor:
        return step.embed(self.lookup, self._scale)
