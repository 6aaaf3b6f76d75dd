"""The token embedding."""

import numpy as np

from strata_core.nn.step import Step, TableLookup
from strata_core.nn.weights import Weights
from strata_core.ops.tensor import Tensor
from strata_core.util.errors import file_error


class Embedding:
    def __init__(self, weights: Weights, scale: float = 1.0, vocabulary: int = 0) -> None:
        """A `vocabulary` says how many of the table's rows are tokens, if the rest are padding."""
        rows = weights.stored("token_embd.weight").shape[0]
        if vocabulary > rows:
            raise file_error(weights.file.path, f"has a vocabulary of {vocabulary:,}, but embeds only {rows:,} tokens")
        self.vocabulary, self._scale = vocabulary or rows, scale
        table = weights.stored("token_embd.weight", (rows, weights.hidden))
        self.lookup = TableLookup(table, 1, lambda ids, first: np.array(ids[first:]))

    def __call__(self, step: Step) -> Tensor:
        return step.embed(self.lookup, self._scale)
