"""Tensors, and the passes over a graph, without a device."""

import numpy as np
import pytest

from strata_core import ops
from strata_core.ops.graph import Graph
from strata_core.ops.tensor import NULL, Dim, Tensor
from strata_core.runtime.arena import compile_graph
from strata_core.runtime.command_list import Join
from strata_core.runtime.fusion import fuse, fuse_routing, overlap_launches
from strata_core.settings.resolve import resolve
from strata_core.weights.types import TYPES


@pytest.fixture
def graph():
    return Graph(4, resolve("cpu"))


def norm(graph, x):
    out = graph.output(x.rows, x.width)
    graph.emit(ops.RmsNorm(x, ops.WeightedSum(), Tensor((x.width,)), 1e-6, out, x.rows))
    return out.values


def test_views_lie_where_numpy_puts_them():
    array = np.zeros((5, 12), np.float32)
    tensor = Tensor.of(array)
    for ours, theirs in (tensor[2], array[2]), (tensor[1:4], array[1:4]), (tensor[1:].columns(4, 3), array[1:, 4:7]):
        assert (ours.address, ours.shape, ours.row_bytes) == (theirs.ctypes.data, theirs.shape, theirs.strides[0])
    assert tensor[:3].overlaps(tensor[2:]) and not tensor[:2].overlaps(tensor[2:])
    assert Tensor((3, 512), TYPES["Q4_K"]).nbytes == 3 * 2 * 144


def test_a_size_that_is_derived_follows_the_step_and_memory_follows_the_limit():
    tokens = Dim(8)
    tensor = Tensor((tokens * 3 + 1, 2))
    tokens.set(2)
    assert (tensor.shape, tensor.nbytes) == ((7, 2), 25 * 8)


def test_the_arena_does_not_grow_with_the_length_of_a_chain(graph):
    x = graph.empty(graph.tokens, 64)
    for _ in range(10):
        x = graph.gather(x, Tensor((graph.tokens,), np.int32))
    assert compile_graph(graph).scratch_bytes == 2 * x.nbytes


@pytest.mark.parametrize("seed", range(10))
def test_tensors_that_are_alive_together_never_overlap(graph, seed):
    rng, tensors, rows = np.random.default_rng(seed), [graph.empty(4, 64)], Tensor((4,), np.int32)
    graph.keep(tensors[0])
    last_read = {0: 40}
    for step in range(40):
        source = int(rng.integers(max(0, step - 6), step + 1))
        tensors.append(graph.gather(tensors[source], rows, graph.empty(4, int(rng.integers(1, 300)))))
        last_read[source], last_read[step + 1] = max(step, last_read[source]), step
    program = compile_graph(graph)
    program.place(Tensor.at(4096, (program.scratch_bytes,)))
    for later, tensor in enumerate(tensors):
        assert not any(tensor.overlaps(tensors[earlier]) for earlier in range(later) if last_read[earlier] >= later - 1)


def test_an_add_goes_into_a_norm_which_leaves_its_inputs_alone(graph):
    x, y = graph.empty(4, 64), graph.empty(4, 64)
    norm(graph, total := x + y)
    (fused,) = fuse(graph)
    assert (fused.source, fused.sum.values, fused.residual) == (x, y, total)


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize("routes_these", [False, True])
def test_only_one_tokens_own_routing_goes_into_the_sort(tokens, routes_these):
    ids, join = Tensor((tokens, 2), np.int32), Join()
    routing = ops.TopK(NULL, ids if routes_these else Tensor((tokens, 2), np.int32), NULL, tokens, 8, 2)
    sort = ops.SortByExpert(ids[:tokens], 2 * tokens, 8, ops.Wave(), ops.Groups())
    launches = [kernel for kernel in fuse_routing([routing, join, sort]) if kernel is not join]
    assert launches == ([ops.TopKAndSort(routing, sort)] if tokens == 1 and routes_these else [routing, sort])


def test_a_kernel_never_reads_early_what_the_one_before_it_writes():
    weights, position, other = (Tensor.at(address, (4,), np.int32) for address in (256, 512, 768))

    def after_a_copy_to(target, kernel):
        return list(overlap_launches([ops.Copy(NULL, target, 4), Join(), kernel]))[2:]

    for target in weights, other:
        gemv = ops.Gemv(TYPES["F32"], (ops.Matrix(weights),) * 3, ops.Activations(NULL, NULL, 0), NULL, 0)
        assert after_a_copy_to(target, gemv) == [gemv] and gemv.prefetches == (target is other)
    conv = ops.CausalConv(NULL, 0, NULL, 4, 1, NULL, ops.Batch(position), NULL, 1, 0)
    assert after_a_copy_to(other, conv) == [conv]
    assert after_a_copy_to(position, conv)[1:] == [conv]
