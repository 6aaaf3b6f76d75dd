"""The dense product, on its own."""

import os
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from strata_core.engine.array_layer import ArrayLayer, Work
from strata_core.engine.handle import check_shape, checked_array
from strata_core.nn.weights import Weight, project
from strata_core.ops import MAX_GEMV_TOKENS, Activate, Operation
from strata_core.runtime.arrays import Shape
from strata_core.runtime.matmul import allocate_inputs
from strata_core.runtime.registry import open_backend
from strata_core.util.errors import InputError
from strata_core.weights.gguf_file import ModelFile
from strata_core.weights.types import QuantType, quant_type

_CHUNK_VALUES = 1 << 22  # of input or output at a time, which bounds the work space
_CHUNK_TOKENS = 512


def checked_weight(given: ArrayLike, kind: str | Enum | None, name: str) -> tuple[Weight, int]:
    """A matrix as users give it, and its number of columns."""
    array = checked_array(given, name, "fiu", (None, None))
    floats = {np.dtype(np.float32): "F32", np.dtype(np.float16): "F16"}
    if array.dtype != np.uint8 and array.dtype not in floats:
        raise InputError(f"{name} holds {array.dtype}: convert it to float32 or float16, or give its blocks as uint8")
    if kind is None and array.dtype not in floats:
        raise InputError(f"{name} holds {array.dtype}, so its type must be named, as in type='Q4_K'")
    found: QuantType = quant_type(floats[array.dtype] if kind is None else kind)
    if array.dtype != np.uint8 and floats.get(array.dtype) != found.name:
        raise InputError(f"{name} must hold {found.name} blocks as uint8, not {array.dtype}")
    if not array.size:
        raise InputError(f"{name} is empty")
    blocks = np.ascontiguousarray(array).view(np.uint8)
    if blocks.shape[1] % found.block_bytes:
        raise InputError(f"a row of {blocks.shape[1]} bytes is no multiple of {found.name}'s {found.block_bytes}")
    return Weight(blocks, found), blocks.shape[1] // found.block_bytes * found.block_weights


class Linear(ArrayLayer):
    """y = x · weightsᵀ, with the weights kept on a device in their GGUF blocks.

    `weights` is uint8 [rows, bytes of a row] with its `type` named, as `gguf.quantize` makes it,
    or float32 or float16 [rows, columns].
    """

    _ARRAYS = (("x", "fiu"),)

    def __init__(
        self, weights: ArrayLike, type: str | Enum | None = None, *, backend: str = "auto", device: int | None = None
    ) -> None:
        weight, columns = checked_weight(weights, type, "weights")
        super().__init__(open_backend(backend, device))
        with self._opening():
            self._weight, self._rows, self._columns = weight, len(weight.data), columns
            self._chunk = max(1, min(_CHUNK_TOKENS, _CHUNK_VALUES // max(self._rows, columns)))
            self._backend.prepare([weight.type])
            memory = self._backend.memory
            weight.address = memory.place(weight.data, "weights")
            self._input = memory.allocate(4 * self._chunk * columns, "work space")
            self._activations = allocate_inputs(self._backend, self._chunk, MAX_GEMV_TOKENS, columns, [weight.type])
            self._output = memory.allocate(4 * self._chunk * self._rows, "work space")

    @classmethod
    def from_gguf(
        cls, path: str | os.PathLike[str], name: str, *, backend: str = "auto", device: int | None = None
    ) -> "Linear":
        with ModelFile(path) as file:
            tensor = file.tensor(name)
            if len(tensor.shape) != 2:
                raise InputError(f"tensor {name!r} has shape {list(tensor.shape)}, so it is not a matrix")
            return cls(tensor.data, tensor.type.name, backend=backend, device=device)

    def _operations(self, tokens: int, is_prefill: bool) -> Iterator[Operation]:
        x = self._activations.of(is_prefill)
        yield Activate(self._input, x, tokens)
        yield from project(self._backend, [self._weight], x, self._output, tokens)

    def _work(self, mode: int, shapes: Sequence[Shape]) -> Work:
        (x,) = shapes
        check_shape(x, "x", (None, self._columns))
        return Work([self._input], [(self._output, (self._rows,))], self._chunk, (x[0] > MAX_GEMV_TOKENS,))

    def __call__(self, x: Any) -> Any:
        """[tokens, columns] -> float32 [tokens, rows], in the same kind of array."""
        return self._call(0, x)[0]
