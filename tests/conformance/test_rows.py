"""The operations on rows of floats, against float64 NumPy."""

import numpy as np
import pytest

from strata_core import ops
from support.arena import relative_error
from support.expert_oracle import activate
from support.oracles import import_oracle


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("activation", [kind for kind in ops.Activation if kind], ids=lambda kind: kind.name)
@pytest.mark.parametrize("width", [96, 77])
def test_activations_with_biases_clamps_and_padding(arena, rng, activation, width):
    source = 6 * rng.standard_normal((5, 2, width), np.float32)
    source[0, 0, :2] = -300, 300
    biases, experts = rng.standard_normal((3, 2, width), np.float32), np.array([2, 0, -1, 1, 2], np.int32)
    source[2] = np.nan
    out = arena.activations(5, width)
    arena.run(ops.Activate(arena.put(np.zeros((5, width), np.float32)), out, 5))  # padding's row stays as it is
    arena.run(
        ops.Activate(arena.put(source), out, 5, activation, 7.0, arena.put(experts), arena.put(biases), up_limit=9.0)
    )
    biased = source.astype(np.float64) + biases[experts]
    expected = np.nan_to_num(activate(activation.name, biased[:, 0], biased[:, 1], 7.0, 9.0))
    assert relative_error(arena.values(out), expected) < 1e-5


@pytest.mark.parametrize(("width", "count"), [(64, 10), (37, 3)])
def test_combine_skips_padding_even_where_it_is_nan(arena, rng, width, count):
    values, weights = rng.standard_normal((3, count, width), np.float32), rng.random((3, count), np.float32)
    experts, biases = rng.integers(4, size=(3, count), dtype=np.int32), rng.standard_normal((4, width), np.float32)
    experts[0, 1] = experts[2] = -1
    expected = 0.5 * np.einsum("tj,tjw->tw", weights * (experts >= 0), values.astype(np.float64) + biases[experts])
    values[experts < 0] = weights[experts < 0] = np.nan
    terms = ops.WeightedSum(arena.put(values), count, 0.5, arena.put(weights), arena.put(experts), arena.put(biases))
    out = arena.empty(3, width)
    arena.run(ops.Combine(terms, out, 3, width))
    assert relative_error(arena.get(out), expected) < 1e-6


@pytest.mark.parametrize(("width", "count"), [(2048, 8), (2880, 10), (100, 1), (8192, 0)])
def test_rmsnorm_adds_the_weighted_sum_first(arena, rng, width, count):
    residual, gain = rng.standard_normal((3, width), np.float32), rng.standard_normal(width, np.float32)
    values, weights = rng.standard_normal((3, count, width), np.float32), rng.random((3, count), np.float32)
    terms = ops.WeightedSum(arena.put(values), count, 0.22, arena.put(weights)) if count else ops.WeightedSum()
    stream, out = arena.empty(3, width), arena.activations(3, width)
    arena.run(ops.RmsNorm(arena.put(residual), terms, arena.put(gain), 0.01, out, 3, stream))
    added = residual + 0.22 * np.einsum("tj,tjw->tw", weights, values.astype(np.float64))
    assert relative_error(arena.get(stream), added) < 1e-6
    expected = added / np.sqrt(np.mean(added**2, axis=1, keepdims=True) + 0.01) * gain
    assert relative_error(arena.values(out), expected) < 1e-6


@pytest.mark.parametrize(("width", "experts"), [(2048, 8), (2880, 5), (100, 1)])
def test_a_router_that_is_fused_with_its_norm(arena, rng, width, experts):
    if not arena.backend.has_fused_kernels:
        pytest.skip("it is for GPUs")
    source, added = rng.standard_normal((2, 3, width), np.float32)
    gain, router = rng.standard_normal(width, np.float32), rng.standard_normal((experts, width), np.float32)
    stream, out, logits = arena.empty(3, width), arena.activations(3, width), arena.empty(3, experts)
    norm = ops.RmsNorm(arena.put(source), ops.WeightedSum(arena.put(added), 1), arena.put(gain), 0.01, out, 3, stream)
    arena.run(ops.NormAndRouter(norm, arena.put(router), logits, experts))
    x = source.astype(np.float64) + added
    expected = x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + 0.01) * gain
    assert relative_error(arena.get(stream), x) < 1e-6 and relative_error(arena.values(out), expected) < 1e-6
    assert relative_error(arena.get(logits), expected @ router.T) < 1e-5


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("width", [37, 300])
def test_add_is_exact(arena, rng, width, in_place):
    a, b = rng.standard_normal((2, 3, width), np.float32)
    left = arena.put(a)
    out = left if in_place else arena.empty(3, width)
    arena.run(ops.Add(left, arena.put(b), out, 3, width))
    assert np.array_equal(arena.get(out), a + b)


@pytest.mark.parametrize(("width", "stride"), [(37, 37), (300, 311)])
def test_gather_takes_rows_in_any_order_and_with_repeats(arena, rng, width, stride):
    source, rows = rng.standard_normal((6, stride), np.float32), np.array([5, 0, 3, 5], np.int32)
    out = arena.empty(len(rows), width)
    arena.run(ops.Gather(arena.put(source), stride, arena.put(rows), out, len(rows), width))
    assert np.array_equal(arena.get(out), source[rows, :width])


def route(arena, logits, top_k, **options):
    ids, weights = arena.empty(len(logits), top_k, dtype=np.int32), arena.empty(len(logits), top_k)
    arena.run(ops.TopK(arena.put(logits, np.float32), ids, weights, *logits.shape, top_k, **options))
    return arena.get(ids), arena.get(weights)


@pytest.mark.parametrize(("experts", "top_k"), [(128, 8), (513, 10), (5, 5), (32, 1)])
def test_route_takes_the_best_and_the_lower_id_on_a_tie(arena, rng, experts, top_k):
    logits = np.round(4 * rng.standard_normal((4, experts))) / 2
    logits[1] -= 1000
    ids, weights = route(arena, logits, top_k)
    assert np.array_equal(ids, np.argsort(-logits, axis=1, kind="stable")[:, :top_k])
    scores = np.exp(np.take_along_axis(logits, ids, axis=1) - logits.max(axis=1, keepdims=True))
    assert relative_error(weights, scores / scores.sum(axis=1, keepdims=True)) < 1e-5


def test_route_gives_valid_ids_for_nan(arena):
    ids, _ = route(arena, np.array([[np.nan] * 6, [np.nan, -np.inf, 1, np.nan, np.inf, np.nan]]), 4)
    assert ids.tolist() == [[0, 1, 2, 3], [4, 2, 1, 0]]


@pytest.mark.parametrize(
    ("experts", "top_k", "groups", "used", "normalises"),
    [(160, 8, 1, 1, True), (256, 8, 8, 4, True), (600, 5, 60, 2, False)],
)
def test_sigmoid_routing_matches_transformers(arena, rng, experts, top_k, groups, used, normalises):
    torch, glm = import_oracle("torch"), import_oracle("transformers.models.glm4_moe.modeling_glm4_moe")
    sizes = {"hidden_size": experts, "n_routed_experts": experts, "num_experts_per_tok": top_k}
    options = {"n_group": groups, "topk_group": used, "norm_topk_prob": normalises, "routed_scaling_factor": 2.5}
    router = glm.Glm4MoeTopkRouter(glm.Glm4MoeConfig(**sizes, **options)).requires_grad_(False)
    logits, biases = rng.standard_normal((5, experts), np.float32), rng.standard_normal(experts, np.float32) / 8 - 1
    router.weight.copy_(torch.eye(experts)), router.e_score_correction_bias.copy_(torch.tensor(biases))
    _, their_weights, their_ids = (each.numpy() for each in router(torch.tensor(logits)))

    routing = ops.SigmoidRouting(arena.put(biases), 2.5, normalises, groups, used)
    ids, weights = route(arena, logits, top_k, sigmoid=routing)
    assert np.array_equal(np.sort(ids), np.sort(their_ids))
    by_id = np.take_along_axis(weights, ids.argsort(), 1), np.take_along_axis(their_weights, their_ids.argsort(), 1)
    assert relative_error(*by_id) < 1e-5


def test_sigmoid_routing_gives_valid_ids_for_nan_and_no_nan_for_an_underflow(arena):
    routing = ops.SigmoidRouting(arena.put(np.zeros(8, np.float32)), groups=4, used_groups=2)
    ids, weights = route(arena, np.array([[np.nan] * 8, [-1000] * 8]), 3, sigmoid=routing)
    assert ids.tolist() == [[0, 1, 2]] * 2 and not weights[1].any()


def test_transpose_swaps_the_axes_within_strided_rows(arena, rng):
    source, out = rng.standard_normal((2, 3 * 5 * 32 + 8), np.float32), arena.empty(2, 3 * 5 * 32)
    arena.run(ops.Transpose(arena.put(source), source.shape[1], out, 2, 3, 5, 32))
    assert np.array_equal(arena.get(out), source[:, :-8].reshape(2, 3, 5, 32).swapaxes(1, 2).reshape(2, -1))


def test_qk_norm_spans_all_heads_and_leaves_the_values(arena, rng):
    qkv, norm_weights = rng.standard_normal((3, 700), np.float32), rng.standard_normal(600, np.float32)
    arena.run(ops.QkNorm(placed := arena.put(qkv), 700, arena.put(norm_weights), 1e-3, 3, 500, 100))
    normed = np.hstack([x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-3) for x in (qkv[:, :500], qkv[:, 500:600])])
    assert relative_error(arena.get(placed), np.hstack([normed * norm_weights, qkv[:, 600:]])) < 1e-5
