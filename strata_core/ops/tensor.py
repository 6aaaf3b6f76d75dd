"""Tensors: an address, a shape and a type. They hold no data, and nothing here touches a device."""

import math
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from strata_core.weights.types import QuantType


class Dim:
    """A size that changes from step to step, such as the number of tokens. Memory is planned for its `limit`."""

    __slots__ = "_factor", "_offset", "_value", "limit"

    def __init__(self, limit: int) -> None:
        self.limit, self._value, self._factor, self._offset = limit, [limit], 1, 0

    def set(self, value: int) -> None:
        """Sets this size, and with it every size that was derived from it."""
        assert 0 <= value <= self.limit
        self._value[0] = value

    def __index__(self) -> int:
        return self._value[0] * self._factor + self._offset

    def _derived(self, factor: int, offset: int) -> "Dim":
        derived = Dim(self.limit * factor + offset)
        derived._value, derived._factor = self._value, self._factor * factor
        derived._offset = self._offset * factor + offset
        return derived

    def __mul__(self, factor: int) -> "Dim":
        return self._derived(factor, 0)

    def __add__(self, offset: int) -> "Dim":
        return self._derived(1, offset)


def limit_of(size: int | Dim) -> int:
    return size.limit if isinstance(size, Dim) else size


class Buffer:
    """The memory behind a tensor and its views. It gets its `address` from an allocation or from the arena."""

    __slots__ = "address", "nbytes"
    address: int

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class Operators(Protocol):
    """The part of a graph that a tensor's operators need."""

    def add(self, a: "Tensor", b: "Tensor") -> "Tensor": ...

    def scale(self, x: "Tensor", factor: float) -> "Tensor": ...


class Tensor:
    """A typed view of a buffer. Only the first axis may be a `Dim`, and only it has its own stride, `row_bytes`.

    The type is NumPy's, or for a weight matrix its GGUF type. A scratch tensor belongs to a `graph`.
    """

    __slots__ = "buffer", "graph", "offset", "row_bytes", "row_shape", "rows", "type"

    def __init__(
        self,
        shape: tuple[int | Dim, ...],
        type: DTypeLike | QuantType = np.float32,
        row_bytes: int | None = None,
        graph: Operators | None = None,
    ) -> None:
        self.rows, self.row_shape = shape[0], tuple(map(limit_of, shape[1:]))
        self.type: np.dtype[Any] | QuantType = type if isinstance(type, QuantType) else np.dtype(type)
        self.row_bytes = self._bytes_of(self.width) if row_bytes is None else row_bytes
        self.buffer, self.offset, self.graph = Buffer(self.nbytes), 0, graph

    @classmethod
    def at(cls, address: int, shape: tuple[int, ...], type: DTypeLike | QuantType = np.uint8) -> "Tensor":
        tensor = cls(shape, type)
        tensor.buffer.address = address
        return tensor

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Tensor":
        """Describes a contiguous array on the host, which the caller keeps alive."""
        return cls.at(array.ctypes.data, array.shape, array.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape at this step's sizes."""
        return int(self.rows), *self.row_shape

    @property
    def width(self) -> int:
        """The number of elements in a row."""
        return math.prod(self.row_shape)

    @property
    def stride(self) -> int:
        """The number of elements from one row to the next."""
        return self.row_bytes // self._bytes_of(1)

    @property
    def nbytes(self) -> int:
        return limit_of(self.rows) * self.row_bytes

    @property
    def quant_type(self) -> QuantType:
        assert isinstance(self.type, QuantType)
        return self.type

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset

    def __index__(self) -> int:
        """A kernel's arguments are packed through this."""
        return self.buffer.address + self.offset

    def __bool__(self) -> bool:
        return self is not NULL

    def _bytes_of(self, elements: int) -> int:
        return self.type.row_bytes(elements) if isinstance(self.type, QuantType) else elements * self.type.itemsize

    def _view(self, view: "Tensor", offset: int) -> "Tensor":
        view.buffer, view.offset, view.graph = self.buffer, self.offset + offset, self.graph
        return view

    def __getitem__(self, rows: int | slice) -> "Tensor":
        """Returns a view of one row, or of consecutive rows."""
        chosen = range(limit_of(self.rows))[rows]
        if isinstance(chosen, int):
            return self._view(Tensor(self.row_shape or (1,), self.type), chosen * self.row_bytes)
        view = Tensor((len(chosen), *self.row_shape), self.type, self.row_bytes)
        return self._view(view, chosen.start * self.row_bytes)

    def columns(self, first: int, count: int | None = None) -> "Tensor":
        """Returns a view of part of every row."""
        shape = self.rows, self.width - first if count is None else count
        return self._view(Tensor(shape, self.type, self.row_bytes), self._bytes_of(first))

    def view(self, *shape: int | Dim, type: DTypeLike | QuantType | None = None) -> "Tensor":
        """Returns the first bytes in another shape, and perhaps another type."""
        view = Tensor(shape, self.type if type is None else type)
        assert view.nbytes <= self.nbytes
        return self._view(view, 0)

    def overlaps(self, other: "Tensor") -> bool:
        return self.address < other.address + other.nbytes and other.address < self.address + self.nbytes

    def __add__(self, other: "Tensor") -> "Tensor":
        assert self.graph
        return self.graph.add(self, other)

    def __mul__(self, factor: float) -> "Tensor":
        assert self.graph
        return self.graph.scale(self, factor)


NULL = Tensor.at(0, (0,))  # a null pointer; the only tensor that is false
