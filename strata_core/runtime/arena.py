"""Lays a graph's scratch tensors out in one allocation, in which those that are never alive together share memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from strata_core import ops
from strata_core.ops.composite import RoutedExperts
from strata_core.ops.graph import Graph
from strata_core.ops.tensor import Buffer, Dim, Tensor
from strata_core.runtime.fusion import fuse
from strata_core.util.sizes import round_up

_ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class Program:
    """A graph after fusion, with an offset in the arena for each scratch tensor. Programs take turns in one arena."""

    operations: Sequence[ops.Operation]
    dims: tuple[Dim, ...]  # which each run sets; the first is the number of tokens
    is_prefill: bool
    offsets: dict[Buffer, int]
    scratch_bytes: int

    @cached_property
    def has_experts(self) -> bool:
        return any(isinstance(operation, RoutedExperts) for operation in self.operations)

    def place(self, arena: Tensor) -> None:
        """Gives the scratch tensors their addresses."""
        assert self.scratch_bytes <= arena.nbytes
        for buffer, offset in self.offsets.items():
            buffer.address = arena.address + offset


def compile_graph(graph: Graph, *dims: Dim, has_fused_kernels: bool = False) -> Program:
    """This is the dry run that sizes the arena. `dims` are the graph's variable sizes besides its tokens."""
    operations = fuse(graph, has_fused_kernels)
    offsets = _lay_out(graph, operations)
    nbytes = max((offset + _size(buffer) for buffer, offset in offsets.items()), default=0)
    return Program(operations, (graph.tokens, *dims), graph.is_prefill, offsets, nbytes)


def _size(buffer: Buffer) -> int:
    return round_up(max(buffer.nbytes, 1), _ALIGNMENT)


def _lay_out(graph: Graph, operations: Sequence[ops.Operation]) -> dict[Buffer, int]:
    """Each buffer takes the first gap that fits, from the first operation that names it until after the last."""
    named = [[tensor.buffer for tensor in ops.tensors_in(op) if tensor.buffer in graph.scratch] for op in operations]
    kept = [buffer for buffer in graph.kept if buffer in graph.scratch]
    kept.sort(key=_size)  # a set's order varies, and the arena's size must not
    named = [kept, *named, [*kept, *graph.results]]
    endings = defaultdict[int, list[Buffer]](list)
    for buffer, index in {buffer: index for index, buffers in enumerate(named) for buffer in buffers}.items():
        endings[index].append(buffer)

    offsets: dict[Buffer, int] = {}
    alive: dict[Buffer, int] = {}
    for index, buffers in enumerate(named):
        for buffer in buffers:
            if buffer not in offsets:
                offsets[buffer] = alive[buffer] = _first_gap(alive, _size(buffer))
        for buffer in endings[index]:
            del alive[buffer]
    return offsets


def _first_gap(alive: dict[Buffer, int], nbytes: int) -> int:
    start = 0
    for buffer in sorted(alive, key=alive.__getitem__):
        if alive[buffer] - start >= nbytes:
            break
        start = alive[buffer] + _size(buffer)
    return start
