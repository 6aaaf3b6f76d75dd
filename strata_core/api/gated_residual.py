"""The gated residual: several residual streams, read through a low-rank gate and written with learnt weights."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from strata_core import ops
from strata_core.api.linear import checked_weight
from strata_core.engine.array_layer import ArrayLayer, Work
from strata_core.engine.handle import check_shape, checked_array, checked_integer
from strata_core.nn.norm import MAX_HIDDEN
from strata_core.nn.weights import Weight
from strata_core.runtime.arrays import Shape
from strata_core.runtime.backend import Backend
from strata_core.runtime.registry import open_backend
from strata_core.util.errors import InputError, quoted
from strata_core.weights.gguf_file import ModelFile
from strata_core.weights.types import QuantType

TypeName = str | Enum | None

_ONLY_WRITES, _READS = 0, 1  # a call's modes


@dataclass(frozen=True)
class GatedWeights:
    gain: Weight  # [streams * hidden]
    down: Weight  # [rank, streams * hidden]
    up: Weight  # [streams * hidden, rank]
    inject: Weight | None  # [streams, streams * hidden]

    def __iter__(self) -> Iterator[Weight]:
        return filter(None, (self.gain, self.down, self.up, self.inject))

    @property
    def first_matrices(self) -> tuple[ops.Matrix, ops.Matrix]:
        """Down and inject."""
        down, inject = (ops.Matrix(w.address, rows=w.rows) if w else ops.Matrix() for w in (self.down, self.inject))
        return down, inject


def has_gated_kernels(kind: QuantType) -> bool:
    return kind.is_float or kind.name == "Q8_0"


def gated_products(
    backend: Backend, weights: GatedWeights, streams: ops.HyperState, out: int, injection: int
) -> Iterator[ops.Operation]:
    """The part of a read that follows GatedNorm."""
    staged = backend.settings.text("GR_PATH") == "staged"
    accumulators = 4 if backend.settings.flag("GR_DOWN_MAX4") and streams.tokens <= 4 else ops.MAX_GEMV_TOKENS
    down, inject = weights.first_matrices
    if weights.inject and weights.inject.type != weights.down.type:
        yield ops.HyperDown(weights.inject.type, streams, (inject, ops.Matrix()), streams.rank, staged, accumulators)
        inject = ops.Matrix()
    yield ops.HyperDown(weights.down.type, streams, (down, inject), 0, staged, accumulators)
    yield ops.HyperUp(weights.up.type, streams, weights.up.address, out, injection if weights.inject else 0)


class GatedResidual(ArrayLayer):
    """A block's connection to a state of several streams, [tokens, streams, hidden].

    `norm` holds the gains as GGUF stores them (Transformers stores them less 1). The matrices are given as to `Linear`,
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
        count, gains = (
            checked_integer(streams, "streams", 1, ops.MAX_STREAMS),
            checked_array(norm, "norm", "f", (None,)),
        )
        types = type if isinstance(type, tuple) and len(type) == 3 else (type,) * 3
        hidden, rank = len(gains) // count, len(checked_array(down, "down", "fiu", (None, None)))
        if len(gains) % (8 * count) or not 0 < hidden <= MAX_HIDDEN:
            raise InputError(f"norm has {len(gains)} gains; a stream needs a multiple of 8, up to {MAX_HIDDEN}")
        if rank % 8 or rank > ops.MAX_RANK:
            raise InputError(f"down has {rank} rows; the rank must be a multiple of 8, up to {ops.MAX_RANK}")
        if not isinstance(epsilon, int | float | np.floating) or not 0 <= epsilon < 1e38:
            raise InputError(f"epsilon must be a number that is not negative, not {quoted(epsilon)}")
        self._weights = GatedWeights(
            checked_weight(gains.astype(np.float32)[None], None, "norm")[0],
            _checked_matrix(down, types[0], "down", rank, len(gains)),
            _checked_matrix(up, types[1], "up", len(gains), rank),
            None if inject is None else _checked_matrix(inject, types[2], "inject", count, len(gains)),
        )
        super().__init__(open_backend(backend, device))
        with self._opening():
            self._count, self._hidden, self._rank, self._epsilon = count, hidden, rank, float(epsilon)
            self._backend.prepare(weight.type for weight in self._weights if weight is not self._weights.gain)
            memory, slices = self._backend.memory, -(-len(gains) // ops.HYPER_SLICE)
            for weight in self._weights:
                weight.address = memory.place(weight.data, "weights")
            self._state, self._normalised, self._partials, self._block, self._injection = (
                memory.allocate(4 * ops.MAX_GEMV_TOKENS * width, "work space")
                for width in (len(gains), len(gains), slices * (rank + count), hidden, count)
            )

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

    def _operations(self, tokens: int, writes: bool, reads: bool) -> Iterator[ops.Operation]:
        streams = ops.HyperState(tokens, self._count, self._hidden, self._rank, self._normalised, self._partials)
        output, gain = self._block if writes else 0, self._weights.gain.address if reads else 0
        split = self._backend.settings.text("GR_PATH") != "plain"
        yield ops.HyperNorm(streams, self._state, output, self._injection, gain, self._epsilon, split)
        if reads:
            yield from gated_products(self._backend, self._weights, streams, self._block, self._injection)

    def _work(self, reads: int, shapes: Sequence[Shape]) -> Work:
        rows, writes = [(self._count, self._hidden), (self._hidden,), (self._count,)], len(shapes) > 1
        check_shape(shapes[0], "state", (None, *rows[0]))
        for shape, name, row in zip(shapes[1:], ("y", "injection"), rows[1:], strict=False):
            check_shape(shape, name, (shapes[0][0], *row))
        buffers, given = (self._state, self._block, self._injection), (writes, reads, reads and self._weights.inject)
        results = [(buffer, row) for buffer, row, is_given in zip(buffers, rows, given, strict=True) if is_given]
        return Work(buffers, results, ops.MAX_GEMV_TOKENS, (writes, bool(reads)))

    def read(self, state: Any) -> tuple[Any, Any]:
        """The block's input [tokens, hidden], and the injection [tokens, streams] with which to write its output."""
        x, *injection = self._call(_READS, state)
        return x, injection[0] if injection else None

    def write(self, state: Any, y: Any, injection: Any) -> Any:
        """A new state: `y`, [tokens, hidden], added to each stream times that stream's injection."""
        return self._call(_ONLY_WRITES, state, y, injection)[0]

    def write_and_read(self, state: Any, y: Any, injection: Any) -> tuple[Any, Any, Any]:
        """The last block's `write` and this one's `read` in one pass: the new state, the input and the injection."""
        state, x, *following = self._call(_READS, state, y, injection)
        return state, x, following[0] if following else None


def _checked_matrix(given: ArrayLike, kind: TypeName, name: str, rows: int, columns: int) -> Weight:
    weight, has_columns = checked_weight(given, kind, name)
    if not has_gated_kernels(weight.type):
        raise InputError(f"{name} is {weight.type.name}, and a gated residual takes F32, F16, BF16 or Q8_0")
    if (len(weight.data), has_columns) != (rows, columns):
        raise InputError(f"{name} has {len(weight.data)} rows of {has_columns} weights, not {rows} of {columns}")
    return weight
