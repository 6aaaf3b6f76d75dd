"""Seeded DeepSeek-V2, V3 and GLM-4.7-Flash, which share one architecture, against Transformers' logits."""

import numpy as np
import pytest

import strata_core as strata
from strata_core import ops
from strata_core.api.model import engine_of
from strata_core.models.architectures import read_network
from strata_core.util.errors import ModelFileError
from strata_core.weights.gguf_file import ModelFile
from support.gguf_files import write_gguf
from support.make_oracles import IDS
from support.oracles import converted_models
from support.routing import recorded_routing, transformers_oracle

NAMES, PROMPT = ["deepseek-v2", "deepseek-v3", "glm-flash"], IDS.tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return converted_models(tmp_path_factory)


def decoded(model, size):
    sequence, batches = engine_of(model).emptied(), (PROMPT[first : first + size] for first in range(0, len(IDS), size))
    return np.vstack([sequence.decode(batch, len(batch)).copy() for batch in batches])


def checked(name, path, backend_name, profile, median, worst, **options):
    """Returns the logits of a prompt, and of the same tokens in batches of 8."""
    with strata.load(path, backend_name, max_context=len(IDS), expert_profile=profile, **options) as model:
        results = model.logits(PROMPT), decoded(model, 8)
    for logits, routing in zip(results, np.split(recorded_routing(profile), 2, axis=1), strict=True):
        transformers_oracle(name, routing).check(logits, median, worst)
    return results


@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_its_chunks_and_single_tokens_all_match(backend_name, folder, tmp_path, name):
    if backend_name == "sycl" and name != "deepseek-v2":
        pytest.skip("a latent of 512 takes 40 s on SYCL's CPU device, and the test on tiles covers it")
    path = folder / f"{name}-F32.gguf"
    whole, batched = checked(name, path, backend_name, tmp_path / "profile", median=2e-3, worst=6e-3)
    with strata.load(path, backend_name, "50%", 200, prefill=17) as model:
        assert np.array_equal(model.logits(PROMPT), whole)
        assert np.array_equal(decoded(model, 1 if backend_name == "cpu" else 7), batched)


@pytest.mark.parametrize("name", NAMES)
def test_quantised_weights_and_an_8_bit_kv_cache(folder, tmp_path, name):
    """The oracle has the weights before they were rounded, which is most of the error."""
    checked(name, folder / f"{name}-Q8_0.gguf", "cpu", tmp_path / "profile", median=0.1, worst=0.2, kv="int8")


def test_quantised_weights_on_tiles(tiles, backend_name, folder, tmp_path):
    checked("glm-flash", folder / "glm-flash-Q8_0.gguf", backend_name, tmp_path / "profile", median=0.1, worst=0.2)


def test_a_token_stores_its_latent_once(folder):
    with strata.load(folder / "glm-flash-F32.gguf", "cpu", max_context=128) as model:
        assert engine_of(model).backend.memory.taken()["keys and values for 128 tokens"] == 128 * 3 * 576 * 2


def test_an_older_file_with_one_tensor_for_keys_and_values_matches(folder, tmp_path):
    with ModelFile(folder / "deepseek-v3-F32.gguf") as file:
        tensors, metadata = {name: tensor.floats() for name, tensor in file.tensors.items()}, dict(file.metadata)
    for layer in range(3):
        keys, values = (tensors.pop(f"blk.{layer}.attn_{part}_b.weight") for part in "kv")
        tensors[f"blk.{layer}.attn_kv_b.weight"] = np.hstack([keys.swapaxes(1, 2), values]).reshape(-1, 512)
    for key in "deepseek2.attention.key_length", "deepseek2.attention.value_length":
        metadata[key] = metadata.pop(f"{key}_mla")
    metadata = {key: value for key, value in metadata.items() if key.startswith(("deepseek2", "tokenizer"))}
    path = write_gguf(tmp_path / "old.gguf", "deepseek2", metadata | {"deepseek2.attention.head_count_kv": 4}, tensors)
    checked("deepseek-v3", path, "cpu", tmp_path / "profile", median=2e-3, worst=6e-3)


@pytest.mark.parametrize(("groups", "used"), [(1, 1), (8, 3)])
def test_unnormalised_routing(arena, groups, used):
    logits = np.random.default_rng(0).standard_normal((6, 160), np.float32)
    logits[1], logits[2, ::2], logits[3] = 0, np.nan, np.nan
    ids, weights = arena.empty(6, 6, dtype=np.int32), arena.empty(6, 6)
    routing = ops.SigmoidRouting(scale=16.0, groups=groups, used_groups=used)
    arena.run(ops.UnnormalisedTopK(ops.TopK(arena.put(logits), ids, weights, 6, 160, 6, sigmoid=routing)))
    ranked = np.nan_to_num(logits, nan=-9).reshape(6, groups, -1)
    unused = np.argsort(-ranked.max(axis=2), kind="stable")[:, used:]
    ranked[np.arange(6)[:, None], unused] = -np.inf
    expected = np.argsort(-ranked.reshape(6, -1), kind="stable")[:, :6]
    assert np.array_equal(arena.get(ids), expected)
    shares = np.exp(logits.astype(np.float64)) / np.exp(logits).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(arena.get(weights), 16 * np.take_along_axis(shares, expected, axis=1), rtol=1e-5)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("attention.kv_lora_rank", 1024, "from a latent of 1024"),
        ("attention.temperature_scale", 0.1, "temperature_scale"),
        ("expert_gating_func", 4, "expert_gating_func of 4"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, key, value, message):
    file = ModelFile(folder / "deepseek-v3-F32.gguf")
    file.metadata[f"deepseek2.{key}"] = value
    with pytest.raises(ModelFileError, match=message):
        read_network(file)
