"""Hyper-connections: a residual of several streams, read through a low-rank gate and written with learnt weights."""

from dataclasses import dataclass, replace
from typing import Self

from strata_core import ops
from strata_core.nn.linear import Linear
from strata_core.nn.norm import require_width
from strata_core.nn.weights import Weights
from strata_core.ops.composite import MatMul
from strata_core.ops.graph import Graph, graph_of
from strata_core.ops.tensor import NULL, Tensor
from strata_core.util.errors import file_error
from strata_core.weights.types import QuantType

_GEMM_TYPES = {"BF16", "Q8_0"}  # of the kernels that round their weights to bfloat16


def has_fused_kernels(kind: QuantType) -> bool:
    return kind.is_float or kind.name == "Q8_0"


def _splits(graph: Graph) -> bool:
    return graph.settings.text("GR_PATH") != "plain"


def _write(streams: Tensor, y: Tensor, injection: Tensor) -> Tensor:
    graph, (count, hidden) = graph_of(streams), streams.row_shape
    graph.emit(
        ops.HyperNorm(ops.HyperState(streams.rows, count, hidden), streams, y, injection, NULL, 0, _splits(graph))
    )
    return streams


def expand_streams(x: Tensor, count: int) -> Tensor:
    """Returns [tokens, count, hidden], in which each stream begins as x."""
    return _write(graph_of(x).empty(x.rows, count, x.width), x, NULL)


@dataclass(frozen=True, eq=False)
class HyperConnection:
    """A block's connection to the streams, [tokens, count, hidden]. Without `inject` it can only read."""

    norm: Tensor  # [count * hidden]
    down: Tensor  # [rank, count * hidden]
    up: Tensor  # [count * hidden, rank]
    inject: Tensor  # [count, count * hidden], or NULL
    epsilon: float

    @classmethod
    def load(cls, weights: Weights, name: str, injects: bool = True) -> Self:
        require_width(weights, multiple=ops.ACTIVATION_BLOCK)
        file = weights.file
        count, rank = (file.integer("{arch}.hyper_connection." + key) for key in ("count", "low_rank"))
        if count > ops.MAX_STREAMS or rank % 8 or rank > ops.MAX_RANK:
            raise file_error(file.path, f"has {count} streams and gates of rank {rank}: not supported")
        width, rows = count * weights.hidden, {f"{name}_down": rank} | ({f"{name}_inject": count} if injects else {})
        down, inject, *_ = *map(weights.keep, weights.side_by_side(f"{name}_down_inject", rows, width)), NULL
        up = weights.matrix(f"{name}_up", width, rank)
        return cls(weights.vector(f"{name}_norm.weight", width), down, up, inject, weights.epsilon)

    def write(self, streams: Tensor, y: Tensor, injection: Tensor) -> Tensor:
        """Adds y to each stream in place, times that stream's injection."""
        return _write(streams, y, injection)

    def read(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the block's input, and the injection [tokens, count] with which to write its output."""
        graph, tokens, (count, hidden), rank = graph_of(streams), streams.rows, streams.row_shape, int(self.down.rows)
        partials = graph.empty(tokens, -(-streams.width // ops.HYPER_SLICE), rank + count)
        hyper = ops.HyperState(tokens, count, hidden, rank, graph.empty(tokens, streams.width), partials)
        norm = ops.HyperNorm(hyper, streams, NULL, NULL, self.norm, self.epsilon, _splits(graph))
        injection = graph.empty(tokens, count) if self.inject else NULL
        types = [weight.quant_type for weight in (self.down, self.up, self.inject or self.down)]
        down, up, inject = (kind.name for kind in types)
        suits_gemm = count <= ops.TILE_STREAMS and {down, up} <= _GEMM_TYPES and inject in (down, "F32")
        if graph.bfloat_tiles and suits_gemm:
            return self._read_on_matrix_cores(graph, norm, injection), injection
        if not graph.is_prefill and all(map(has_fused_kernels, types)):
            return self._read_fused(graph, norm, injection), injection
        return self._read_by_matmul(graph, norm, injection), injection

    @property
    def _down_and_inject(self) -> tuple[ops.Matrix, ops.Matrix]:
        return ops.Matrix(self.down, 0, int(self.down.rows)), ops.Matrix(self.inject, 0, int(self.inject.rows))

    def _read_fused(self, graph: Graph, norm: ops.HyperNorm, injection: Tensor) -> Tensor:
        hyper, (down, inject), staged = norm.hyper, self._down_and_inject, graph.settings.text("GR_PATH") == "staged"
        graph.emit(norm)
        if self.inject and self.inject.type != self.down.type:
            graph.emit(ops.HyperDown(self.inject.quant_type, hyper, (inject, ops.Matrix()), hyper.rank, staged))
            inject = ops.Matrix()
        graph.emit(ops.HyperDown(self.down.quant_type, hyper, (down, inject), 0, staged))
        x = graph.empty(hyper.tokens, hyper.hidden)
        graph.emit(ops.HyperUp(self.up.quant_type, hyper, self.up, x, injection))
        return x

    def _read_on_matrix_cores(self, graph: Graph, norm: ops.HyperNorm, injection: Tensor) -> Tensor:
        hyper, (slices, stride) = norm.hyper, norm.hyper.partials.row_shape
        wide = graph.forms(hyper.tokens, hyper.normalised.width, (), bfloat=True)
        low = graph.empty(hyper.tokens, hyper.rank)
        graph.emit(replace(norm, forms=wide))
        is_mixed = bool(self.inject) and self.inject.type != self.down.type
        graph.emit(ops.HyperDownGemm(self.down.quant_type, hyper, self._down_and_inject, wide, is_mixed))
        graph.emit(ops.HyperActivate(hyper, slices, stride, low, injection))
        narrow, x = graph.operand(low, (), bfloat=True), graph.output(hyper.tokens, hyper.hidden)
        graph.emit(ops.HyperUpGemm(self.up.quant_type, hyper, self.up, narrow, wide, x))
        return x.values

    def _read_by_matmul(self, graph: Graph, norm: ops.HyperNorm, injection: Tensor) -> Tensor:
        hyper, first = norm.hyper, tuple(filter(None, (self.down, self.inject)))
        wide = replace(graph.forms(hyper.tokens, hyper.normalised.width, ()), values=hyper.normalised)
        graph.emit(norm if all(weight.quant_type.is_float for weight in first) else replace(norm, forms=wide))
        projected = hyper.partials.view(hyper.tokens, sum(int(weight.rows) for weight in first))
        graph.emit(MatMul(first, wide, projected))
        graph.emit(
            ops.HyperActivate(hyper, 1, projected.width, low := graph.empty(hyper.tokens, hyper.rank), injection)
        )
        gates, x = Linear(self.up)(low), graph.output(hyper.tokens, hyper.hidden)
        graph.emit(ops.HyperMean(hyper, gates, x))
        return x.values
