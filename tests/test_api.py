"""The public names, and what they say to bad input. tests/conformance holds their arithmetic to the oracles."""

import subprocess
import sys
import tomllib
from pathlib import Path

import gguf
import numpy as np
import pytest

import strata_core as strata
from support.tiny_models import write_experts, write_model

X = np.random.default_rng(0).standard_normal((2, 256), np.float32)
IDS, WEIGHTS = np.array([[0, 1], [2, 3]]), np.full((2, 2), 0.5)
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def refused(message):
    return pytest.raises(strata.StrataError, match=message)


def assert_close(actual, expected, tolerance):
    assert actual.dtype == np.float32 and actual.shape == expected.shape
    assert (np.linalg.norm(actual - expected, axis=1) <= tolerance * np.linalg.norm(expected, axis=1)).all()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture(scope="module")
def model(path):
    with strata.load(path, "cpu", 8, max_context=16) as opened:
        yield opened


@pytest.fixture(scope="module")
def experts(path):
    with strata.open_experts(path, "cpu", 8) as opened:
        yield opened


def test_importing_brings_in_no_vendor_and_nothing_slow():
    heavy = "cuda hip dpctl torch gguf jinja2 tokenizers tqdm huggingface_hub strata_cuda strata_rocm strata_sycl"
    code = f"import sys, strata_core.cli.main; print(*sys.modules.keys() & {heavy!r}.split())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.parametrize("tokens", [0, 1, 9, 515])
def test_linear_on_blocks_from_gguf(tokens):
    rng = np.random.default_rng(tokens)
    blocks = gguf.quantize(rng.standard_normal((37, 96), np.float32), Q8_0)
    x = rng.standard_normal((96, tokens)).T  # float64, and not in rows
    for kind in (Q8_0, "q8_0"):
        with strata.Linear(blocks, kind, backend="cpu") as linear:
            assert_close(linear(x), x @ gguf.dequantize(blocks, Q8_0).T, 0.02)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_linear_keeps_its_own_copy_of_floats(dtype):
    weights = np.random.default_rng(1).standard_normal((45, 5)).astype(dtype).T
    expected = X[:, :45].astype(np.float64) @ weights.T
    with strata.Linear(weights, backend="cpu") as linear:
        weights[:] = 0
        assert_close(linear(X[:, :45]), expected, 1e-5)


def test_linear_from_a_file(path):
    tensor = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == "output.weight")
    with strata.Linear.from_gguf(path, "output.weight", backend="cpu") as linear:
        assert_close(linear(X), X.astype(np.float64) @ gguf.dequantize(tensor.data, tensor.tensor_type).T, 0.02)
        with refused(r"x has shape \[2, 255\], and must have \[any, 256\]"):
            linear(X[:, 1:])
    with refused("has no tensor 'absent'"):
        strata.Linear.from_gguf(path, "absent", backend="cpu")
    with refused("has no tensor"):
        strata.Linear.from_gguf(path, ["output.weight"], backend="cpu")
    with refused(r"'blk.0.ffn_up_exps.weight' has shape \[16, 256, 256\]"):
        strata.Linear.from_gguf(path, "blk.0.ffn_up_exps.weight", backend="cpu")


@pytest.mark.parametrize(
    ("weights", "kind", "message"),
    [
        (np.zeros((2, 34), np.uint8), None, "its type must be named"),
        (np.zeros((2, 35), np.uint8), "Q8_0", "35 bytes is no multiple of Q8_0's 34"),
        (np.zeros((2, 34), np.uint8), "Q9_9", "'Q9_9' is not supported"),
        (np.zeros((2, 34), np.float32), "Q8_0", "must hold Q8_0 blocks as uint8"),
        (np.zeros((2, 34)), None, "float64: convert it to float32"),
        (np.zeros((2, 34)), "F32", "float64: convert it to float32"),
        (np.zeros((2, 34), np.int8), None, "int8: .* as uint8"),
        (np.zeros((0, 32), np.float32), None, "is empty"),
        (np.zeros(32, np.float32), None, "shape"),
    ],
)
def test_bad_weights_for_linear(weights, kind, message):
    with refused(message):
        strata.Linear(weights, kind, backend="cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer": 2}, "layer must be an integer from 0 to 1"),
        ({"layer": -1}, "layer must be"),
        ({"layer": 1.0}, "layer must be"),
        ({"x": X[0]}, r"x has shape \[256\]"),
        ({"x": X[:, :32]}, r"must have \[any, 256\]"),
        ({"x": X * 1j}, "x must hold numbers"),
        ({"x": [[1.0], [1.0, 2.0]]}, "x is not an array"),
        ({"x": None}, "x must hold numbers"),
        ({"expert_ids": IDS[:1]}, "expert_ids has shape"),
        ({"expert_ids": IDS * 1.0}, "expert_ids must hold integers"),
        ({"expert_ids": IDS + 13}, "expert id 16 is out of range"),
        ({"expert_ids": IDS - 2}, "expert id -2 is out of range"),
        ({"expert_ids": IDS + 2**32}, "expert id 4294967296 is out of range"),
        ({"weights": WEIGHTS[:, :1]}, "weights has shape"),
    ],
)
def test_a_bad_call_of_experts_changes_nothing(experts, change, message):
    call = {"layer": 0, "x": X, "expert_ids": IDS, "weights": WEIGHTS}
    before, stats = experts(**call), experts.stats
    with refused(message):
        experts(**call | change)
    assert experts.stats == stats
    assert np.array_equal(experts(**call), before)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([320], "token id 320 is out of range"),
        ([5, -1], "token id -1 is out of range"),
        ([2**70], "must hold integers"),
        ([1.0], "must hold integers"),
        ([[1, 2]], "shape"),
        ([1] * 17, "17 tokens overflow the context of 16"),
    ],
)
def test_bad_token_ids(model, ids, message):
    for method in (model.logits, model.generate):
        with refused(message):
            method(ids)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": b"bytes"}, "must hold integers"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"prompt": [1], "chat": True}, "as text"),
        ({"prompt": [{"role": "user", "content": "Hi"}]}, "messages to chat"),
        ({"max_tokens": -1}, "max_tokens must be"),
        ({"max_tokens": 17}, "overflow the context"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"seed": "7"}, "seed must be"),
    ],
)
def test_generate_refuses_when_called_and_not_when_iterated(model, change, message):
    with refused(message):
        model.generate(**{"prompt": "a"} | change)


def test_no_tokens_and_a_full_context(model):
    assert model.logits([]).shape == (0, 320)
    assert model.logits(np.arange(16, dtype=np.uint8)).shape == (16, 320)
    assert list(model.generate("a", max_tokens=0)) == []


@pytest.mark.parametrize("opener", [strata.load, strata.open_experts])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"path": None}, "named by its path"),
        ({"backend": "abacus"}, "no backend 'abacus'"),
        ({"backend": None}, "chosen by name"),
        ({"device": 7}, "has no device 7"),
        ({"expert_cache": 3}, "too small"),
        ({"expert_cache": 0.5}, "the expert cache must be"),
    ],
)
def test_bad_arguments_at_opening(path, opener, change, message):
    with refused(message):
        opener(**{"path": path, "backend": "cpu"} | change)


@pytest.mark.parametrize("max_context", [0, 1.5, True, 1 << 40])
def test_bad_sizes_of_context(path, max_context):
    with refused("max_context must be"):
        strata.load(path, "cpu", max_context=max_context)


def test_a_count_of_experts_that_the_tensors_contradict(tmp_path):
    with refused("expert_count of 8, but its tensors hold 16"):
        strata.load(write_model(tmp_path / "m.gguf", layers=1, metadata={"{arch}.expert_count": 8}), "cpu")


def test_logits_that_are_not_finite_are_refused(tmp_path):
    path = write_model(tmp_path / "m.gguf", extra_tensors={"output_norm.weight": np.full(256, 3e38, np.float32)})
    with strata.load(path, "cpu") as model, pytest.raises(strata.StrataError, match="not finite"):
        model.logits([1, 2])


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert strata.__version__ == project["version"]


def test_experts_tell_their_shape(path):
    with strata.open_experts(path, "cpu") as experts:
        assert (experts.layers, experts.num_experts, experts.top_k, experts.hidden) == ((0, 1), 16, 4, 256)
        assert repr(experts) == "<Experts of 2 layers from 0 to 1: num_experts=16, top_k=4, hidden=256>"
    assert "closed" in repr(experts)


def test_use_after_close(path):
    model, experts = strata.load(path, "cpu", max_context=16), strata.open_experts(path, "cpu")
    linear, unfinished = strata.Linear(X, backend="cpu"), model.generate("a", max_tokens=8)
    for opened in 2 * (model, experts, linear):
        opened.close()
    for use in (
        lambda: model.logits([1]),
        lambda: model.tokenize("a"),
        lambda: model.generate("a"),
        lambda: next(unfinished),
        lambda: experts(0, X, IDS, WEIGHTS),
        lambda: experts.stats,
        lambda: experts.layers,
        lambda: linear(X),
    ):
        with refused("has been closed"):
            use()


@pytest.mark.parametrize("name", ["blk.0.attn_q.bias", "blk.1.ffn_up_shexp.weight", "rope_freqs.weight"])
def test_load_refuses_a_tensor_that_it_would_not_read(tmp_path, name):
    path = write_model(tmp_path / "m.gguf", extra_tensors={name: np.ones(256, np.float32)})
    with refused(f"'{name}', which is not supported"):
        strata.load(path, "cpu")
    with strata.open_experts(path, "cpu") as experts:
        assert experts(0, X, IDS, WEIGHTS).any()


@pytest.mark.parametrize("opener", [strata.load, strata.open_experts])
@pytest.mark.parametrize("scales", [np.ones((16, 2), np.float32), np.full(16, np.nan, np.float32)])
def test_expert_scales_that_cannot_be_applied_are_refused_by_name(tmp_path, opener, scales):
    path = write_model(tmp_path / "m.gguf", extra_tensors={"blk.1.ffn_down_exps.scale": scales})
    with refused(r"'blk\.1\.ffn_down_exps\.scale'"):
        opener(path, "cpu")


def test_experts_that_need_other_arithmetic_are_refused_by_name(tmp_path):
    with refused("a ReLU gate"):
        strata.open_experts(write_experts(tmp_path / "e.gguf", "smallthinker"), "cpu")


def test_keys_and_values_that_cannot_be_stored_so_are_refused(tmp_path):
    path = write_model(tmp_path / "m.gguf", layers=1, head_dim=24)
    for kv, cause in ("int4", "kv must be f16 or int8"), ("int8", "needs heads of a multiple of 32"):
        with pytest.raises(strata.StrataError, match=cause):
            strata.load(path, "cpu", kv=kv)


def test_a_context_beyond_the_models_own_gets_a_warning(tmp_path, caplog):
    path = write_model(tmp_path / "m.gguf", layers=1, metadata={"{arch}.context_length": 100})
    for context in 100, 101:
        strata.load(path, "cpu", max_context=context).close()
        assert ("the model is for 100 tokens" in caplog.text) == (context > 100)
