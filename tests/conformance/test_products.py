"""Dense and grouped GEMVs of every type, against gguf's dequantiser in float64."""

from dataclasses import replace

import numpy as np
import pytest

import strata_core as strata
from strata_core import ops
from strata_core.runtime.lowering import matmul_kernels
from strata_core.util.sizes import round_up
from strata_core.weights.reference import dequantise, random_blocks
from strata_core.weights.types import TYPES
from support.arena import exactly_quantisable, relative_error
from support.blocks import ggml_blocks

EXACT = 2e-5  # of float32 sums, where the activations lose nothing
every_type = pytest.mark.parametrize("kind", TYPES.values(), ids=TYPES)
some_types = pytest.mark.parametrize("kind", [TYPES[n] for n in ("Q4_K", "Q6_K", "Q8_0", "F16")], ids=lambda k: k.name)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def oracle(x, blocks, kind):
    return x.astype(np.float64) @ dequantise(blocks, kind).astype(np.float64).T


def multiply(arena, kind, matrices, x, implementation=None, **changes):
    rows = arena.activations(*x.shape)
    out = arena.empty(len(x), sum(map(len, matrices)))
    placed = [(kind, ops.Matrix(arena.put(blocks), rows=len(blocks))) for blocks in matrices]
    (product,) = matmul_kernels(arena.backend, placed, rows, out, tokens=len(x))
    product = replace(product, prefetches=True, **changes)
    arena.run(ops.Activate(arena.put(x), rows, len(x)), product, gemv=implementation)
    return arena.get(out)


@every_type
def test_random_blocks_with_ragged_rows_and_columns(arena, rng, kind):
    columns = {1: 1001, 32: 1440, 64: 1472, 256: 1280}[kind.block_weights]
    blocks, x = random_blocks(kind, 67, columns, rng), exactly_quantisable(rng, 3, columns)
    assert relative_error(multiply(arena, kind, [blocks], x), oracle(x, blocks, kind)) < EXACT


@pytest.mark.parametrize("name", [name for name, kind in TYPES.items() if not kind.is_float])
def test_blocks_from_llama_cpp_with_gaussian_activations(arena, rng, name):
    blocks, x = ggml_blocks(name), rng.standard_normal((4, 512), np.float32)
    y = multiply(arena, TYPES[name], [blocks], x)
    assert relative_error(y.ravel(), oracle(x, blocks, name).ravel()) < 0.01


@every_type
def test_a_token_gets_the_same_bits_in_any_batch(arena, rng, kind):
    blocks, x = random_blocks(kind, 21, 768, rng), rng.standard_normal((19, 768), np.float32)
    together = multiply(arena, kind, [blocks], x)
    for first, count in ((18, 1), (5, 2), (9, 3), (0, 4), (2, 5), (7, 8)):
        assert np.array_equal(multiply(arena, kind, [blocks], x[first : first + count]), together[first:][:count])


@every_type
def test_the_portable_gemv_matches_the_dequantiser(arena, rng, kind):
    blocks, x = random_blocks(kind, 131, 512, rng), exactly_quantisable(rng, 9, 512)
    assert relative_error(multiply(arena, kind, [blocks], x, "portable"), oracle(x, blocks, kind)) < EXACT


@every_type
def test_dequantise(arena, rng, kind):
    blocks, out = random_blocks(kind, 3, 768, rng), arena.empty(3, 768)
    arena.run(ops.Dequantise(kind, arena.put(blocks), out, 3, 768, 12.0))
    assert relative_error(arena.get(out), 12 * dequantise(blocks, kind)) < 1e-6


@some_types
@pytest.mark.parametrize(("threads", "lanes"), [(64, 8), (256, 8), (128, 16), (256, "subgroup")])
def test_long_rows_in_every_division_of_the_work(arena, rng, kind, threads, lanes):
    blocks, x = random_blocks(kind, 35, 8448, rng), exactly_quantisable(rng, 2, 8448)
    y = multiply(
        arena, kind, [blocks], x, threads=threads, lanes=arena.backend.subgroup if lanes == "subgroup" else lanes
    )
    assert relative_error(y, oracle(x, blocks, kind)) < EXACT


@some_types
def test_one_row_of_one_block(arena, rng, kind):
    blocks = random_blocks(kind, 1, kind.block_weights, rng)
    x = np.full((1, kind.block_weights), 127 / 64, np.float32)
    assert relative_error(multiply(arena, kind, [blocks], x), oracle(x, blocks, kind)) < 1e-3


@some_types
def test_three_matrices_lie_side_by_side(arena, rng, kind):
    matrices, x = [random_blocks(kind, rows, 512, rng) for rows in (33, 7, 18)], exactly_quantisable(rng, 2, 512)
    assert relative_error(multiply(arena, kind, matrices, x), oracle(x, np.vstack(matrices), kind)) < EXACT


@some_types
@pytest.mark.parametrize("size", [1e-30, 1e6, 1e30])
def test_activations_beyond_the_range_of_float16(arena, rng, kind, size):
    blocks, x = random_blocks(kind, 32, 512, rng), np.abs(exactly_quantisable(rng, 2, 512)) * np.float32(size)
    assert relative_error(multiply(arena, kind, [blocks], x), oracle(x, blocks, kind)) < 1e-4


@some_types
def test_zero_gives_zero_and_nan_stays_in_its_own_token(arena, rng, kind):
    blocks, x = random_blocks(kind, 16, 512, rng), exactly_quantisable(rng, 3, 512)
    x[0], x[1, 77] = 0, np.nan
    y = multiply(arena, kind, [blocks], x)
    assert not y[0].any()
    assert np.isnan(y[1]).all()
    assert relative_error(y[2], oracle(x[2], blocks, kind)) < EXACT


@every_type
def test_groups_read_their_slots_and_write_only_their_pairs(arena, rng, kind):
    rows, columns, top_k = 19, 768, 3
    experts = [random_blocks(kind, rows, columns, rng) for _ in range(5)]
    stride = round_up(experts[0].nbytes, 16)
    slab = np.full((5, stride), 0xFF, np.uint8)
    slab[:, : experts[0].nbytes] = [blocks.ravel() for blocks in experts]
    chosen = [(4, [0, 5, 11, 3]), (1, [7]), (4, [1, 2])]
    words = np.zeros((6, ops.GROUP_WORDS), np.int32)
    for group, (slot, pairs) in zip(words, chosen, strict=False):
        group[: 2 + len(pairs)] = slot, len(pairs), *pairs
    words[3] = 0, 1, 9, *[0] * 7  # left over from an earlier call
    groups = ops.Groups(arena.put([len(chosen), *words.ravel()], np.int32), 4, len(words))
    x, source, out = exactly_quantisable(rng, 4, columns), arena.activations(4, columns), arena.empty(12, rows)

    matrix = [(kind, ops.Matrix(arena.put(slab), stride, rows))]
    (product,) = matmul_kernels(arena.backend, matrix, source, out, groups=groups, pairs_per_input=top_k)
    arena.run(ops.Activate(arena.put(x), source, 4), replace(product, prefetches=True))
    y = arena.get(out)
    for slot, pairs in chosen:
        assert relative_error(y[pairs], oracle(x[np.array(pairs) // top_k], experts[slot], kind)) < EXACT
    assert np.isnan(y[[4, 6, 8, 9, 10]]).all()


@pytest.mark.parametrize("kind", [TYPES[name] for name in ("Q4_K", "Q6_K", "Q8_0")], ids=lambda kind: kind.name)
def test_one_warp_to_a_row_stays_within_a_relative_l1_of_1e_5(backend_name, rng, kind, monkeypatch):
    monkeypatch.setenv("STRATA_PRODUCT_FILL", "0")  # or so small a matrix would get whole warps anyway
    blocks, x, results = random_blocks(kind, 40, 1024, rng), rng.standard_normal((3, 1024), np.float32), []
    for switch in "01":
        monkeypatch.setenv("STRATA_MMVQ_WARP1", switch)
        with strata.Linear(blocks, kind.name, backend=backend_name) as linear:
            results.append(linear(x))
    assert np.abs(results[1] - results[0]).sum() / np.abs(results[0]).sum() < 1e-5
    assert backend_name == "cpu" or not np.array_equal(*results), "the switch did nothing"
