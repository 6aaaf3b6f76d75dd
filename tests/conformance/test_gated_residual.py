"""The gated residual at Qwen3.8-Flash-Next's sizes, against Transformers and float64 NumPy."""

from functools import cache
from itertools import product

import numpy as np
import pytest

import strata_core as strata
from strata_core import ops
from strata_core.ops.tensor import NULL
from strata_core.weights.reference import dequantise, random_blocks
from strata_core.weights.types import TYPES
from support.arena import relative_error
from support.expert_oracle import sigmoid
from support.gguf_files import write_gguf
from support.oracles import import_oracle

REAL = 4, 2560, 320


@cache
def make(types, sizes=REAL):
    (streams, hidden, rank), rng = sizes, np.random.default_rng(0)
    shapes = (rank, streams * hidden), (streams * hidden, rank), (streams, streams * hidden)
    # Norm weights this large put the gates well away from one half.
    norm = 8 * rng.standard_normal(streams * hidden, np.float32)
    return norm, *(random_blocks(TYPES[name], *shape, rng) for name, shape in zip(types, shapes, strict=True))


def inputs(tokens, sizes=REAL):
    (streams, hidden, _), rng = sizes, np.random.default_rng(1)
    state = rng.standard_normal((tokens, streams, hidden), np.float32) * np.arange(1, streams + 1)[:, None]
    return state.astype(np.float32), rng.standard_normal((tokens, hidden), np.float32), rng.random((tokens, streams))


def exact_read(state, norm, matrices, types):
    (tokens, count, _), state = state.shape, state.astype(np.float64)
    down, up, inject = (dequantise(*pair).astype(np.float64) for pair in zip(matrices, types, strict=True))
    n = (state / np.sqrt(np.mean(state**2, axis=-1, keepdims=True) + 1e-6)).reshape(tokens, -1) * norm
    low = n @ down.T / count
    return (sigmoid(low * sigmoid(low) @ up.T) * n).reshape(state.shape).mean(axis=1), 2 * sigmoid(n @ inject.T / count)


@pytest.mark.parametrize("name", ["BF16", "Q8_0"])
@pytest.mark.any_width
def test_a_read_and_a_write_match_transformers(backend_name, name):
    torch, module = import_oracle("torch"), import_oracle("transformers.models.qwen4_exp.modeling_qwen4_exp")
    norm, *matrices = make((name,) * 3)
    config = module.Qwen4ExpTextConfig(hc_count=4, hidden_size=2560, hc_lowrank=320, rms_norm_eps=1e-6)
    theirs = module.Qwen4ExpTextGatedResidual(config).requires_grad_(False)
    theirs.hc_norm.weight.copy_(torch.from_numpy(norm - 1))
    layers = theirs.input_mix_weight_down, theirs.input_mix_weight_up, theirs.block_inject_weight
    for layer, blocks in zip(layers, matrices, strict=True):
        layer.weight.copy_(torch.from_numpy(dequantise(blocks, name)))
    state, y, _ = inputs(11)
    expected_x, _, expected_injection = (part.numpy() for part in theirs(torch.from_numpy(state).flatten(1)))

    with strata.GatedResidual(norm, *matrices, name, backend=backend_name) as ours:
        x, injection = ours.read(state)
        written = ours.write(state, y, injection)
    assert relative_error(x, expected_x) < 1e-5
    assert relative_error(injection, expected_injection) < 1e-5
    assert relative_error(written, state + expected_injection[:, :, None] * y[:, None]) < 1e-5


@pytest.mark.parametrize("name", ["BF16", "Q8_0"])
@pytest.mark.parametrize("injects", [True, False])
def test_every_path_and_batch_gives_the_same_bits(backend_name, monkeypatch, name, injects):
    norm, down, up, inject = make((name,) * 3)
    state, y, injection = inputs(8)
    expected = None
    for path, max4 in product(("plain", "split", "staged"), "01"):
        monkeypatch.setenv("STRATA_GR_PATH", path)
        monkeypatch.setenv("STRATA_GR_DOWN_MAX4", max4)
        with strata.GatedResidual(norm, down, up, inject if injects else None, name, backend=backend_name) as layer:
            if expected is None:
                written = layer.write(state, y, injection)
                expected = *layer.read(state), written, *layer.read(written)
            for count in range(1, 9):
                last = slice(8 - count, 8)
                actual = *layer.read(state[last]), *layer.write_and_read(state[last], y[last], injection[last])
                for ours, theirs in zip(actual, expected, strict=True):
                    assert ours is theirs is None or np.array_equal(ours, theirs[last]), (path, max4, count)


@pytest.mark.parametrize(
    ("types", "sizes"), [(("F32", "F16", "BF16"), (3, 40, 8)), (("Q8_0", "Q8_0", "F32"), (8, 168, 352))]
)
@pytest.mark.parametrize("path", ["split", "staged"])
def test_ragged_sizes_and_mixed_types_from_a_file(backend_name, tmp_path, monkeypatch, types, sizes, path):
    monkeypatch.setenv("STRATA_GR_PATH", path)
    norm, *matrices = make(types, sizes)
    tensors = {
        f"blk.0.hc_ffn_{n}.weight": pair for n, *pair in zip(("down", "up", "inject"), matrices, types, strict=True)
    }
    tensors = {name: tuple(pair) for name, pair in tensors.items()} | {"blk.0.hc_ffn_norm.weight": norm}
    file = write_gguf(
        tmp_path / "m.gguf", "qwen4exp", {"qwen4exp.hyper_connection.count": np.uint32(sizes[0])}, tensors
    )
    state = inputs(3, sizes)[0]
    with strata.GatedResidual.from_gguf(file, "blk.0.hc_ffn", backend=backend_name) as layer:
        x, injection = layer.read(state)

    expected_x, expected_injection = exact_read(state, norm, matrices, types)
    assert relative_error(x, expected_x) < 1e-5 > relative_error(injection, expected_injection)


@pytest.mark.parametrize(
    ("name", "injected", "sizes"),
    [("BF16", "BF16", (3, 448, 136)), ("Q8_0", "Q8_0", (4, 64, 32)), ("Q8_0", "F32", (4, 64, 160))],
)
def test_a_prompts_read_on_tiles_does_not_depend_on_its_other_tokens(tiles, arena, name, injected, sizes):
    (count, hidden, rank), kind, state = sizes, TYPES[name], inputs(131, sizes)[0]
    norm, *matrices = make(types := (name, name, injected), sizes)
    norm = norm / 4
    (down, up, inject), slices = map(arena.put, matrices), -(-count * hidden // ops.HYPER_SLICE)

    def read(state):
        streams = ops.HyperState(tokens := len(state), *sizes, NULL, arena.empty(tokens, slices, rank + count))
        wide, narrow = (arena.rounded_activations(tokens, width) for width in (count * hidden, rank))
        low, injection, x = arena.empty(tokens, rank), arena.empty(tokens, count), arena.activations(tokens, hidden)
        arena.run(
            ops.HyperNorm(streams, arena.put(state), NULL, NULL, arena.put(norm), 1e-6, True, wide),
            ops.HyperDownGemm(
                kind, streams, (ops.Matrix(down, rows=rank), ops.Matrix(inject, rows=count)), wide, injected != name
            ),
            ops.HyperActivate(streams, slices, rank + count, low, injection),
            ops.Activate(low, narrow, tokens),
            ops.HyperUpGemm(kind, streams, up, narrow, wide, x),
        )
        return arena.values(x), arena.get(injection)

    whole, expected = read(state), exact_read(state, norm, matrices, types)
    assert all(error < 0.005 for error in map(relative_error, whole, expected))  # factors keep 8 significant bits
    assert all(np.array_equal(part, all_rows[126:]) for part, all_rows in zip(read(state[126:]), whole, strict=True))


def test_float_inject_weights_ride_in_the_launch_of_another_type(arena):
    if not arena.backend.has_fused_kernels:
        pytest.skip("it is for GPUs")
    (count, hidden, rank) = sizes = 4, 448, 36
    _, down, _, inject = make(("Q8_0", "F32", "F32"), sizes)
    x = inputs(3, sizes)[0].reshape(3, -1)
    hyper = ops.HyperState(3, *sizes, arena.put(x), arena.empty(3, -(-count * hidden // ops.HYPER_SLICE), rank + count))
    matrices, floats = (ops.Matrix(arena.put(down), rows=rank), ops.Matrix()), ops.Matrix(arena.put(inject), rows=count)
    arena.run(ops.HyperDown(TYPES["Q8_0"], hyper, matrices, 0, True, float_matrix=floats))
    expected = x.astype(np.float64) @ np.vstack([dequantise(down, "Q8_0"), dequantise(inject, "F32")]).T
    assert relative_error(arena.get(hyper.partials).sum(axis=1), expected) < 1e-5


def test_refusals_name_the_matrix():
    norm, down, up, _ = make(("F32",) * 3, (2, 128, 8))
    with pytest.raises(strata.StrataError, match="up has 8 rows of 256 weights, not 256 of 8"):
        strata.GatedResidual(norm, down, down, type="F32", streams=2)
    with pytest.raises(strata.StrataError, match="down is Q4_0"):
        strata.GatedResidual(norm, np.zeros((8, 144), np.uint8), up, type="Q4_0", streams=2)
