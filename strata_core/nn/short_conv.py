"""A short causal convolution with a residual, as Inkling has."""

import numpy as np

from strata_core import ops
from strata_core.nn.linear import Linear
from strata_core.nn.step import Step
from strata_core.nn.weights import Weights
from strata_core.ops.tensor import NULL, Tensor
from strata_core.util.errors import file_error


class ShortConv:
    """Adds each channel's convolution to it, and divides by the root of the number of terms."""

    def __init__(self, weights: Weights, name: str, width: int, dynamic_heads: int = 0) -> None:
        """With `dynamic_heads`, each of that many heads also has taps that are projected from the layer's input."""
        self._taps = taps = weights.file.integer("{arch}.shortconv.l_cache", minimum=2)
        if taps - 1 > ops.MAX_REACH:
            raise file_error(weights.file.path, f"has convolutions of {taps} taps, which is not supported")
        # The file has [width, taps], with the oldest token's first.
        self._weights = weights.constant(np.ascontiguousarray(weights.floats(f"{name}.weight", width, taps).T[::-1]))
        self._head_size, self._scale = width // (dynamic_heads or 1), ((2 if dynamic_heads else 1) * taps + 1) ** -0.5
        rows = dynamic_heads * taps
        self.dynamic = Linear(weights.matrix(f"{name}_proj", rows, weights.hidden)) if dynamic_heads else None

    def __call__(self, x: Tensor, step: Step, visit: int, layer_input: Tensor = NULL) -> Tensor:
        """Each `visit` of a looped layer has its own state."""
        assert x.stride == x.width
        dynamic, out = self.dynamic(layer_input) if self.dynamic else NULL, step.graph.empty(x.rows, x.width)
        history = step.cache.state((self, visit), self._taps - 1, x.width)
        taps = self._weights, dynamic, self._head_size, self._taps, self._scale
        step.graph.emit(ops.ShortConv(x, *taps, history, step.batch, out, x.rows, x.width))
        return out
