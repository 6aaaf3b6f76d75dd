"""`GatedResidual`: one hyper-connection, on its own."""

import os
from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from strata_core import ops
from strata_core.engine.array_layer import KEPT_CALLS, ArrayLayer, Work, place_works
from strata_core.engine.executor import Executor
from strata_core.engine.tracing import MAX_DECODE_TOKENS
from strata_core.engine.weight_loader import checked_weight, load_weights
from strata_core.nn.hyper_connections import HyperConnection, has_fused_kernels
from strata_core.nn.norm import MAX_HIDDEN
from strata_core.nn.weights import Weight
from strata_core.ops.graph import Graph
from strata_core.ops.tensor import NULL
from strata_core.runtime.arrays import Shape
from strata_core.runtime.registry import open_backend
from strata_core.runtime.self_check import build_and_check
from strata_core.util.checks import check_shape, checked_array, checked_integer
from strata_core.util.errors import InputError, quoted
from strata_core.weights.gguf_file import ModelFile

TypeName = str | Enum | None

_ONLY_WRITES, _READS = 0, 1  # a call's modes


class GatedResidual(ArrayLayer):
    """A block's connection to a state of several streams, [tokens, streams, hidden].

    `norm` has the weights as GGUF stores them (Transformers stores them less 1). The matrices are given as to `Linear`,
    in a float type or Q8_0; `type` names that of all three, or of each. Without `inject` it can only read.
    """

    _ARRAYS = ("state", "fiu"), ("y", "fiu"), ("injection", "fiu")

    def __init__(
        self,
        norm: ArrayLike,
        down: ArrayLike,
        up: ArrayLike,
        inject: ArrayLike | None = None,
        type: TypeName | tuple[TypeName, TypeName, TypeName] = None,
        *,
        streams: int = 4,
        epsilon: float = 1e-6,
        backend: str = "auto",
        device: int | None = None,
    ) -> None:
        count = checked_integer(streams, "streams", 1, ops.MAX_STREAMS)
        norm = checked_array(norm, "norm", "f", (None,))
        types = type if isinstance(type, tuple) and len(type) == 3 else (type,) * 3
        hidden, rank = len(norm) // count, len(checked_array(down, "down", "fiu", (None, None)))
        if len(norm) % (8 * count) or not 0 < hidden <= MAX_HIDDEN:
            raise InputError(f"norm has {len(norm)} gains; a stream needs a multiple of 8, up to {MAX_HIDDEN}")
        if rank % 8 or rank > ops.MAX_RANK:
            raise InputError(f"down has {rank} rows; the rank must be a multiple of 8, up to {ops.MAX_RANK}")
        if not isinstance(epsilon, int | float | np.floating) or not 0 <= epsilon < 1e38:
            raise InputError(f"epsilon must be a number that is not negative, not {quoted(epsilon)}")
        weights = [
            checked_weight(norm.astype(np.float32)[None], None, "norm"),
            _checked_matrix(down, types[0], "down", rank, len(norm)),
            _checked_matrix(up, types[1], "up", len(norm), rank),
            *([] if inject is None else [_checked_matrix(inject, types[2], "inject", count, len(norm))]),
        ]
        super().__init__(open_backend(backend, device))
        with self._opening():
            build_and_check(self._backend, (weight.tensor.quant_type for weight in weights[1:]))
            load_weights(self._backend.memory, weights)
            norm_weight, down_weight, up_weight, inject_weight, *_ = *(weight.tensor for weight in weights), NULL
            self._layer = HyperConnection(norm_weight, down_weight, up_weight, inject_weight, float(epsilon))
            self._rows = (count, hidden), (hidden,), (count,)  # of the state, y and the injection
            self._works = {call: self._trace(*call) for call in ((False, True), (True, False), (True, True))}
            place_works(self._backend, list(self._works.values()))
            self._executor = Executor(self._backend, KEPT_CALLS)

    @classmethod
    def from_gguf(
        cls, path: str | os.PathLike[str], name: str, *, backend: str = "auto", device: int | None = None
    ) -> "GatedResidual":
        """`name` is what the tensors' names begin with, as in "blk.0.hc_attn" or "output_hc"."""
        with ModelFile(path) as file:
            norm, up = (file.tensor(f"{name}_{part}.weight") for part in ("norm", "up"))
            streams, inject = (
                file.integer("{arch}.hyper_connection.count", 4),
                file.tensors.get(f"{name}_inject.weight"),
            )
            if (merged := file.tensors.get(f"{name}_down_inject.weight")) and (rank := merged.shape[0] - streams) > 0:
                down, inject = merged.rows(0, rank), merged.rows(rank, streams)
            else:
                down = file.tensor(f"{name}_down.weight")
            return cls(
                norm.floats().ravel(),
                down.data,
                up.data,
                inject.data if inject else None,
                (down.type.name, up.type.name, inject.type.name if inject else None),
                streams=streams,
                epsilon=file.number("{arch}.attention.layer_norm_rms_epsilon", 1e-6),
                backend=backend,
                device=device,
            )

    def _trace(self, writes: bool, reads: bool) -> Work:
        graph = Graph(MAX_DECODE_TOKENS, self._backend.settings)
        state, *written = inputs = [graph.empty(graph.tokens, *row) for row in self._rows[: 3 if writes else 1]]
        results = [self._layer.write(state, *written)] if writes else []
        return Work.compile(graph, inputs, [*results, *(filter(None, self._layer.read(state)) if reads else ())])

    def _work(self, reads: int, shapes: Sequence[Shape]) -> Work:
        check_shape(shapes[0], "state", (None, *self._rows[0]))
        for shape, name, row in zip(shapes[1:], ("y", "injection"), self._rows[1:], strict=False):
            check_shape(shape, name, (shapes[0][0], *row))
        return self._works[len(shapes) > 1, bool(reads)]

    def read(self, state: Any) -> tuple[Any, Any]:
        """Returns the block's input [tokens, hidden], and the injection [tokens, streams] for writing its output."""
        x, *injection = self._call(_READS, state)
        return x, injection[0] if injection else None

    def write(self, state: Any, y: Any, injection: Any) -> Any:
        """Returns a new state: `y`, [tokens, hidden], added to each stream times that stream's injection."""
        return self._call(_ONLY_WRITES, state, y, injection)[0]

    def write_and_read(self, state: Any, y: Any, injection: Any) -> tuple[Any, Any, Any]:
        """Does the last block's `write` and this one's `read` at once. Returns the state, input and injection."""
        state, x, *following = self._call(_READS, state, y, injection)
        return state, x, following[0] if following else None


def _checked_matrix(given: ArrayLike, kind: TypeName, name: str, rows: int, columns: int) -> Weight:
    weight = checked_weight(given, kind, name)
    found, (has_rows, has_columns) = weight.tensor.quant_type, weight.tensor.shape
    if not has_fused_kernels(found):
        raise InputError(f"{name} is {found.name}, and a gated residual takes F32, F16, BF16 or Q8_0")
    if (has_rows, has_columns) != (rows, columns):
        raise InputError(f"{name} has {has_rows} rows of {has_columns} weights, not {rows} of {columns}")
    return weight
