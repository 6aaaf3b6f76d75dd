"""`Linear`: one matrix in its GGUF blocks, on its own."""

import os
from collections.abc import Sequence
from enum import Enum
from typing import Any

from numpy.typing import ArrayLike

from strata_core import nn
from strata_core.engine.array_layer import KEPT_CALLS, ArrayLayer, Work, place_works
from strata_core.engine.executor import Executor
from strata_core.engine.tracing import MAX_DECODE_TOKENS
from strata_core.engine.weight_loader import checked_weight, load_weights
from strata_core.ops.graph import Graph
from strata_core.runtime.arrays import Shape
from strata_core.runtime.registry import open_backend
from strata_core.runtime.self_check import build_and_check
from strata_core.util.checks import check_shape
from strata_core.util.errors import InputError
from strata_core.weights.gguf_file import ModelFile

_CHUNK_VALUES = 1 << 22  # of input or output at a time, which bounds the work space
_CHUNK_TOKENS = 512


class Linear(ArrayLayer):
    """Computes y = x · weightsᵀ, with the weights kept on a device in their GGUF blocks.

    `weights` is uint8 [rows, bytes of a row] with its `type` named, as `gguf.quantize` makes it,
    or float32 or float16 [rows, columns].
    """

    _ARRAYS = (("x", "fiu"),)

    def __init__(
        self, weights: ArrayLike, type: str | Enum | None = None, *, backend: str = "auto", device: int | None = None
    ) -> None:
        weight = checked_weight(weights, type, "weights")
        super().__init__(open_backend(backend, device))
        with self._opening():
            self._layer, self._columns = nn.Linear(weight.tensor), weight.tensor.width
            build_and_check(self._backend, self._layer.types)
            load_weights(self._backend.memory, [weight])
            chunk = max(1, min(_CHUNK_TOKENS, _CHUNK_VALUES // max(weight.tensor.shape)))
            self._decode, self._prefill = self._trace(min(chunk, MAX_DECODE_TOKENS), False), self._trace(chunk, True)
            place_works(self._backend, [self._decode, self._prefill])
            self._executor = Executor(self._backend, KEPT_CALLS)

    @classmethod
    def from_gguf(
        cls, path: str | os.PathLike[str], name: str, *, backend: str = "auto", device: int | None = None
    ) -> "Linear":
        with ModelFile(path) as file:
            tensor = file.tensor(name)
            if len(tensor.shape) != 2:
                raise InputError(f"tensor {name!r} has shape {list(tensor.shape)}, so it is not a matrix")
            return cls(tensor.data, tensor.type.name, backend=backend, device=device)

    def _trace(self, max_tokens: int, is_prefill: bool) -> Work:
        graph = Graph(max_tokens, self._backend.settings, is_prefill, self._backend.has_tiles)
        x = graph.empty(graph.tokens, self._columns)
        return Work.compile(graph, [x], [self._layer(x)])

    def _work(self, mode: int, shapes: Sequence[Shape]) -> Work:
        (x,) = shapes
        check_shape(x, "x", (None, self._columns))
        return self._prefill if x[0] > MAX_DECODE_TOKENS else self._decode

    def __call__(self, x: Any) -> Any:
        """Maps [tokens, columns] to float32 [tokens, rows], in the same kind of array."""
        return self._call(0, x)[0]
