"""The list of operations that a forward pass emits, and the scratch tensors between them."""

import weakref
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from strata_core import ops
from strata_core.ops.tensor import NULL, Buffer, Dim, Tensor
from strata_core.settings.resolve import Settings
from strata_core.util.sizes import round_up
from strata_core.weights.types import QuantType


def input_forms(
    rows: int | Dim, width: int, gemm: ops.Arithmetic | None = None, floats: bool = True
) -> ops.Activations:
    """Returns tensors, not yet allocated, for the forms that a GEMV reads, or else a GEMM of quantised weights."""
    padded = round_up(width, ops.ACTIVATION_BLOCK)
    values = Tensor((rows, width), row_bytes=4 * padded) if floats or gemm is None else NULL
    if gemm is ops.Arithmetic.BFLOAT16_TILES:
        return ops.Activations(values, NULL, width, Tensor((rows, padded), np.uint16), for_gemm=True)
    packed = Tensor((rows, padded // ops.ACTIVATION_BLOCK * ops.PACKED_BLOCK_BYTES), np.uint8)
    return ops.Activations(values, packed, width, for_gemm=gemm is not None)


def quantised_arithmetic(settings: Settings) -> ops.Arithmetic:
    """Returns the arithmetic of a GEMM of quantised weights."""
    return ops.Arithmetic.BFLOAT16_TILES if settings.text("TILE_TYPE") == "bfloat16" else ops.Arithmetic.INT8_TILES


def has_bfloat_tiles(settings: Settings) -> bool:
    return settings.text("TILE_TYPE") != "int8-only"


class Graph:
    """A forward pass is traced once, for up to `max_tokens`. Nothing runs, and no tensor has an address yet."""

    def __init__(self, max_tokens: int, settings: Settings, is_prefill: bool = False, has_tiles: bool = False) -> None:
        self.tokens, self.settings, self.is_prefill = Dim(max_tokens), settings, is_prefill
        self.has_tiles, self.matrix_cores = has_tiles, is_prefill and has_tiles  # for attention, and for weights
        self.operations: list[ops.Operation] = []
        self.scratch: set[Buffer] = set()
        self.kept: set[Buffer] = set()  # scratch that lasts from before the first operation until after the last
        self.results: set[Buffer] = set()  # and scratch that lasts from its first use until after the last
        self._operands: dict[Tensor, ops.Activations] = {}

    @property
    def bfloat_tiles(self) -> bool:
        """Whether this pass may use the kernels that have only bfloat16 tiles."""
        return self.matrix_cores and has_bfloat_tiles(self.settings)

    def emit(self, operation: ops.Operation) -> None:
        self.operations.append(operation)

    def _adopt(self, tensor: Tensor) -> Tensor:
        if tensor:
            tensor.graph = weakref.proxy(self)  # a cycle would keep a closed model's file mapped
            self.scratch.add(tensor.buffer)
        return tensor

    def empty(self, *shape: int | Dim, type: DTypeLike = np.float32) -> Tensor:
        """Returns a scratch tensor, whose memory is used again after the last operation that names it."""
        return self._adopt(Tensor(shape, type))

    def keep(self, *tensors: Tensor) -> None:
        """Marks inputs and outputs, whose memory nothing else may use."""
        self.kept.update(tensor.buffer for tensor in tensors if tensor)

    def _adopt_forms(self, forms: ops.Activations) -> ops.Activations:
        for tensor in ops.tensors_in(forms):
            self._adopt(tensor)
        return forms

    def forms(
        self, rows: int | Dim, width: int, weight_types: Iterable[QuantType], bfloat: bool = False
    ) -> ops.Activations:
        """Returns scratch for the input of weights of these types. `bfloat` is for a kernel that reads nothing else."""
        usual = quantised_arithmetic(self.settings) if self.matrix_cores else None
        gemm = ops.Arithmetic.BFLOAT16_TILES if bfloat else usual
        return self._adopt_forms(input_forms(rows, width, gemm, any(kind.is_float for kind in weight_types)))

    def output(self, rows: int | Dim, width: int) -> ops.Activations:
        """Returns scratch for a kernel that can also quantise what it writes. The result is its `values`."""
        forms = input_forms(rows, width)
        return self._adopt_forms(replace(forms, packed=NULL) if self.matrix_cores else forms)  # the CPU always packs

    def operand(self, x: Tensor, weight_types: Iterable[QuantType], bfloat: bool = False) -> ops.Activations:
        """Returns x in the form that weights of these types read. It is quantised once, whatever reads it."""
        forms = self.forms(x.rows, x.width, weight_types, bfloat)
        if x not in self._operands:
            self._operands[x] = forms
            self.emit(ops.Activate(x, forms, x.rows))
        known = self._operands[x]
        known.values = known.values or forms.values
        return known

    def combine(self, terms: ops.WeightedSum, rows: int | Dim, width: int) -> Tensor:
        out = self.empty(rows, width)
        self.emit(ops.Combine(terms, out, rows, width))
        return out

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        assert a.stride == b.stride == a.width == b.width
        out = self.empty(a.rows, *a.row_shape)
        self.emit(ops.Add(a, b, out, a.rows, a.width))
        return out

    def scale(self, x: Tensor, factor: float) -> Tensor:
        assert x.stride == x.width
        return self.combine(ops.WeightedSum(x, 1, factor), x.rows, x.width)

    def gather(self, x: Tensor, rows: Tensor, out: Tensor = NULL) -> Tensor:
        """Returns x[rows], where `rows` is a tensor of indices."""
        out = out or self.empty(rows.rows, x.width)
        self.emit(ops.Gather(x, x.stride, rows, out, rows.rows, x.width))
        return out


def graph_of(x: Tensor) -> Graph:
    assert isinstance(x.graph, Graph)
    return x.graph
