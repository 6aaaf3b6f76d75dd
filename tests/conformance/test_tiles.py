"""Prefill's GEMMs on matrix cores, against gguf's dequantiser in float64."""

from dataclasses import replace

import numpy as np
import pytest

import strata_core as strata
from strata_core import ops
from strata_core.runtime import self_check
from strata_core.runtime.backend import Backend
from strata_core.runtime.lowering import matmul_kernels
from strata_core.runtime.registry import open_backend
from strata_core.weights.reference import dequantise, random_blocks
from strata_core.weights.types import TYPES
from support.arena import exactly_quantisable, relative_error
from support.expert_oracle import expert_sum
from support.routing import recorded_routing, reference_oracle
from support.tiny_models import write_experts, write_model

pytestmark = pytest.mark.usefixtures("tiles")

ROUNDED = 0.005  # both factors keep 8 significant bits
BFLOAT16, INT8, FMA = ops.Arithmetic
QUANTISED = [name for name, kind in TYPES.items() if not kind.is_float]


def multiply(arena, name, matrices, x, is_short, arithmetic=BFLOAT16):
    rows, out = arena.rounded_activations(*x.shape), arena.empty(len(x), sum(map(len, matrices)))
    if TYPES[name].is_float or arithmetic is INT8:
        rows = replace(arena.activations(*x.shape), for_gemm=True)
    placed = [(TYPES[name], ops.Matrix(arena.put(blocks), rows=len(blocks))) for blocks in matrices]
    (product,) = matmul_kernels(arena.backend, placed, rows, out, tokens=len(x))
    assert isinstance(product, ops.Gemm)
    arena.run(ops.Activate(arena.put(x), rows, len(x)), replace(product, is_short=is_short, arithmetic=arithmetic))
    return arena.get(out)


@pytest.mark.parametrize("name", QUANTISED)
def test_ragged_rows_columns_and_tokens(arena, name):
    rng, columns = np.random.default_rng(0), {32: 352, 64: 320, 256: 512}[TYPES[name].block_weights]
    blocks, x = random_blocks(TYPES[name], 67, columns, rng), rng.standard_normal((19, columns), np.float32)
    y = multiply(arena, name, [blocks], x, is_short=True)
    assert relative_error(y, x @ dequantise(blocks, name).astype(float).T) < ROUNDED
    x = exactly_quantisable(rng, *x.shape)
    y = multiply(arena, name, [blocks], x, is_short=True, arithmetic=INT8)
    assert relative_error(y, x @ dequantise(blocks, name).astype(float).T) < 1e-5


@pytest.mark.parametrize(("name", "columns"), [("F32", 96), ("F32", 67), ("F16", 72), ("BF16", 136), ("BF16", 35)])
def test_floats_keep_sixteen_bits_in_tiles_of_either_length(arena, name, columns):
    rng = np.random.default_rng(0)
    blocks, x = random_blocks(TYPES[name], 67, columns, rng), rng.standard_normal((37, columns), np.float32)
    y = multiply(arena, name, [blocks], x, is_short=True)
    assert relative_error(y, x @ dequantise(blocks, name).astype(float).T) < 2**-16
    assert np.array_equal(multiply(arena, name, [blocks], x, is_short=False), y)
    y = multiply(arena, name, [blocks], x, is_short=True, arithmetic=FMA)
    assert relative_error(y, x @ dequantise(blocks, name).astype(float).T) < 1e-6
    assert np.array_equal(multiply(arena, name, [blocks], x[5:8], is_short=True, arithmetic=FMA), y[5:8])


@pytest.mark.parametrize(("arithmetic", "limit"), [(BFLOAT16, ROUNDED), (INT8, 0.01)])
def test_a_tokens_bits_depend_on_no_other_token_however_large(arena, arithmetic, limit):
    rng = np.random.default_rng(0)
    matrices = [random_blocks(TYPES["Q6_K"], rows, 512, rng) for rows in (65, 3, 20)]
    x = rng.standard_normal((2 * ops.TILE_TOKENS + 21, 512), np.float32)
    x[1] *= 1e30
    x[2, 7] = np.nan
    y, sound = multiply(arena, "Q6_K", matrices, x, False, arithmetic), np.arange(len(x)) != 2
    assert np.isnan(y[2]).all()
    assert relative_error(y[sound], x[sound] @ dequantise(np.vstack(matrices), "Q6_K").astype(float).T) < limit
    for rows in (slice(140, 141), slice(70, 135)):
        assert np.array_equal(multiply(arena, "Q6_K", matrices, x[rows], True, arithmetic), y[rows])


@pytest.mark.any_width
@pytest.mark.parametrize(("tile_type", "limit"), [("bfloat16", 0.01), ("int8-only", 0.03)])
def test_experts_with_overfull_groups_in_waves(backend_name, tmp_path, monkeypatch, tile_type, limit):
    monkeypatch.setenv("STRATA_TILE_TYPE", tile_type)
    types = {"": "Q4_K", "blk.0.ffn_up": "Q8_0", "blk.1.ffn_down": "F16"}
    path, rng = write_experts(tmp_path / "m.gguf", experts=6, types=types), np.random.default_rng(0)
    ids = rng.integers(-1, 5, (140, 3))
    ids[:, 0] = 3
    call = rng.standard_normal((140, 256), np.float32), ids, rng.random(ids.shape) + 0.1
    with strata.open_experts(path, backend_name, "100%") as experts:
        results = [experts(layer, *call) for layer in range(2)]
    for layer, y in enumerate(results):
        assert relative_error(y, expert_sum(path, layer, *call)) < limit
    monkeypatch.setenv("STRATA_TILE_SHORT_PAIRS", "1000")
    monkeypatch.setenv("STRATA_PROMPT_CHUNK", "137")
    with strata.open_experts(path, backend_name, 4) as experts:
        assert np.array_equal(experts(0, *call), results[0])


@pytest.mark.any_width
@pytest.mark.parametrize(("tile_type", "limit"), [("bfloat16", 0.02), ("int8", 0.04)])
def test_a_whole_model_in_any_chunks(backend_name, tmp_path, monkeypatch, tile_type, limit):
    monkeypatch.setenv("STRATA_TILE_TYPE", tile_type)
    path, ids = write_model(tmp_path / "m.gguf"), np.random.default_rng(0).integers(256, size=40).tolist()
    with strata.load(path, backend_name, expert_profile=tmp_path / "profile") as model:
        logits = model.logits(ids)
    reference_oracle(path, ids, recorded_routing(tmp_path / "profile")).check(logits, median=limit, worst=2 * limit)
    monkeypatch.setenv("STRATA_PROMPT_CHUNK", "13")
    with strata.load(path, backend_name, 9) as model:
        assert np.array_equal(model.logits(ids), logits)


@pytest.mark.parametrize("wrong", ["product", "attention"])
def test_tiles_that_fail_their_check_are_left_out(backend_name, monkeypatch, caplog, wrong):
    def spoiled(backend, operations, *rest, record=Backend.record):
        *others, last = operations
        if wrong == "attention" and isinstance(last, ops.FlashAttention):
            last = replace(last, attend=replace(last.attend, window=20))
        if wrong == "product" and isinstance(last, ops.Gemm):
            last = replace(last, gemv=replace(last.gemv, tokens=last.gemv.tokens - 1))
        return record(backend, [*others, last], *rest)

    monkeypatch.setattr(self_check, "_passes", lambda backend, unit, kernel, check: check())
    monkeypatch.setattr(Backend, "record", spoiled)
    with open_backend(backend_name) as backend:
        assert backend.has_tiles
        self_check.build_and_check(backend, [TYPES["Q8_0"]])
        assert not backend.has_tiles
    assert f"{wrong} gave wrong results" in caplog.text and "slower decode kernels" in caplog.text
