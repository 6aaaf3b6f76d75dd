"""The weights that stay on the device: everything but the routed experts."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_core.ops import Activations, Matrix, Operation
from strata_core.runtime.backend import Backend
from strata_core.runtime.matmul import products
from strata_core.runtime.memory import ALIGNMENT, Memory
from strata_core.util.errors import file_error
from strata_core.util.progress import progress
from strata_core.util.sizes import MIB, round_up
from strata_core.weights.disk import Disk
from strata_core.weights.gguf_file import ModelFile, Tensor
from strata_core.weights.types import TYPES, QuantType

_BATCH_BYTES = 256 * MIB  # drivers round each allocation up, by as much as 2 MiB, so weights share them
_READ_BYTES = 32 * MIB  # from the disk at a time
_LINE = 256  # each starts on a boundary that keeps its rows in whole cache lines


@dataclass
class Weight:
    data: NDArray[Any]
    type: QuantType
    tensor: Tensor | None = None  # if `data` is its bytes, unchanged
    address: int = 0  # once allocated

    @property
    def rows(self) -> int:
        return math.prod(self.data.shape[:-1])


class DenseWeights:
    """Layers name what they need, which checks it. Only then is anything compiled or copied."""

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self._weights: list[Weight] = []
        self._to_copy: list[Weight] = []
        self._named: set[str] = set()

    def tensor(self, name: str, shape: Sequence[int] | None = None) -> Tensor:
        """One that stays on the host."""
        self._named.add(name)
        return self.file.tensor(name, shape)

    def side_by_side(self, merged: str, rows: Mapping[str, int], columns: int) -> list[Tensor]:
        """Matrices that read one input, which a converter may have merged. They stay on the host."""
        if merged not in self.file.tensors:
            return [self.tensor(name, (count, columns)) for name, count in rows.items()]
        whole, counts = self.tensor(merged, (sum(rows.values()), columns)), list(rows.values())
        return [whole.rows(sum(counts[:index]), count) for index, count in enumerate(counts)]

    def keep(self, tensor: Tensor, rows: NDArray[np.uint8] | None = None) -> Weight:
        """On the device: a matrix, or a view of some of its rows."""
        self._weights.append(Weight(tensor.data, tensor.type, tensor) if rows is None else Weight(rows, tensor.type))
        return self._weights[-1]

    def matrix(self, name: str, rows: int, columns: int) -> Weight:
        return self.keep(self.tensor(name, (rows, columns)))

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        """On the host. A vector may be stored in any shape."""
        stored = self.file.tensors.get(name)
        is_reshaped = stored is not None and (math.prod(stored.shape),) == shape
        return self.tensor(name, None if is_reshaped else shape).floats().reshape(shape)

    def keep_floats(self, values: NDArray[np.float32]) -> Weight:
        self._weights.append(Weight(values, TYPES["F32"]))
        return self._weights[-1]

    def vector(self, name: str, size: int, scale: float = 1.0) -> Weight:
        return self.keep_floats(self.floats(name, size) * scale)

    def refuse_others(self, accounted: Iterable[str]) -> None:
        """A tensor that nothing reads is arithmetic that would silently be left out."""
        if others := self.file.tensors.keys() - self._named - set(accounted):
            raise file_error(self.file.path, f"has the tensor {min(others)!r}, which is not supported")

    @property
    def types(self) -> list[QuantType]:
        """Of the matrices."""
        return [weight.type for weight in self._weights if weight.data.ndim > 1]

    @property
    def nbytes(self) -> int:
        return sum(weight.data.nbytes for weight in self._weights)

    def allocate(self, backend: Backend, may_map: bool) -> None:
        """With `may_map`, the device reads them where they lie."""
        batches: list[list[Weight]] = []
        room = 0
        for weight in self._weights:
            tensor, weight.address = weight.tensor, 0
            if tensor and may_map and tensor.offset % ALIGNMENT == 0:
                weight.address = backend.memory.map(tensor)
            if not weight.address:
                if weight.data.nbytes > room:
                    batches.append([])
                    room = _BATCH_BYTES
                batches[-1].append(weight)
                room -= round_up(weight.data.nbytes, _LINE)
        for batch in batches:
            address = backend.memory.allocate(sum(round_up(w.data.nbytes, _LINE) for w in batch), "dense weights")
            for weight in batch:
                weight.address = address
                address += round_up(weight.data.nbytes, _LINE)
        self._to_copy = [weight for batch in batches for weight in batch]

    def copy(self, memory: Memory, disk: Disk | None) -> None:
        with progress("loading weights", sum(weight.data.nbytes for weight in self._to_copy), "B") as bar:
            for weight in self._to_copy:
                if disk and (tensor := weight.tensor):
                    for first in range(0, tensor.nbytes, _READ_BYTES):
                        piece = disk.gather(
                            tensor.shard, [tensor.offset + first], min(_READ_BYTES, tensor.nbytes - first)
                        )
                        memory.upload(weight.address + first, piece)
                else:
                    memory.upload(weight.address, weight.data)
                bar.update(weight.data.nbytes)


def address_of(weight: Weight | None) -> int:
    return weight.address if weight else 0


def project(backend: Backend, weights: Sequence[Weight], x: Activations, out: int, tokens: int) -> Iterator[Operation]:
    """out[tokens, all the weights' rows] = x · weightsᵀ"""
    matrices = [(weight.type, Matrix(weight.address, rows=weight.rows)) for weight in weights]
    return products(backend, matrices, x, out, tokens=tokens)
