"""Whole small models, whose logits depend on their experts, against a float64 forward pass."""

import numpy as np
import pytest

import strata_core as strata
from support.arena import relative_error
from support.reference_model import reference_logits
from support.tiny_models import write_model

IDS = np.random.default_rng(0).integers(256, size=45).tolist()
MIXED = {"": "Q4_K", "blk.1.ffn_down": "Q6_K", "attn_v": "Q6_K", "token_embd": "Q8_0", "output.weight": "Q6_K"}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "mixed.gguf", types=MIXED, shards=3)


def median_error(actual, expected):
    """A near-tie in a router can fall either way, which changes that token and no check can forbid."""
    return np.median([relative_error(*rows) for rows in zip(actual, expected, strict=True)])


@pytest.mark.parametrize("architecture", ["qwen3moe", "granitemoe"])
@pytest.mark.parametrize(("types", "tolerance"), [({"": "F16"}, 2e-3), ({"": "BF16"}, 2e-3), (MIXED, 0.05)], ids=str)
def test_logits_match_the_reference(backend_name, tmp_path, architecture, types, tolerance):
    path = write_model(tmp_path / "m.gguf", architecture, types=types)
    with strata.load(path, backend_name, "25%", max_context=64) as model:
        logits = model.logits(IDS)
    assert logits.dtype == np.float32
    assert median_error(logits, reference_logits(path, IDS)) < tolerance


def decoded(model, window, prompt=13):
    context = model._session.emptied()
    if prompt:
        context.prompt(IDS[:prompt])
    windows = (IDS[first : first + window] for first in range(prompt, len(IDS), window))
    return np.vstack([context.window(ids, len(ids)).copy() for ids in windows])


def test_backends_agree(backend_name, mixed):
    """In decoding, where every backend rounds activations in the same way."""
    with strata.load(mixed, backend_name, 12) as model, strata.load(mixed, "cpu") as reference:
        assert median_error(decoded(model, 1, prompt=0), decoded(reference, 1, prompt=0)) < 0.03


def test_no_cache_size_tier_chunk_or_window_changes_a_bit(backend_name, mixed, monkeypatch):
    with strata.load(mixed, backend_name) as model:
        prompt, decode = model.logits(IDS), decoded(model, 1)
    assert median_error(decode, reference_logits(mixed, IDS)[13:]) < 0.05
    for cache, window, register, chunk in ((4, 1, 1, 512), (4, 8, 0, 9), (11, 3, 1, 16), ("100%", 4, 0, 512)):
        monkeypatch.setenv("STRATA_REGISTER_MAPPING", str(register))
        monkeypatch.setenv("STRATA_PROMPT_CHUNK", str(chunk))
        with strata.load(mixed, backend_name, cache, max_context=len(IDS)) as model:
            assert np.array_equal(model.logits(IDS), prompt), cache
            assert np.array_equal(decoded(model, window), decode), cache


@pytest.mark.parametrize(("register", "segments"), [("1", 1), ("0", 5)])
def test_the_host_joins_a_step_only_for_the_ring(backend_name, mixed, monkeypatch, register, segments):
    monkeypatch.setenv("STRATA_REGISTER_MAPPING", register)
    with strata.load(mixed, backend_name, 12) as model:
        context = model._session.context
        assert context._steps.get(context._forward, 1, False, 1).segments == segments


def test_greedy_text_follows_the_logits_even_if_the_model_is_used_in_between(backend_name, mixed):
    with strata.load(mixed, backend_name, 12) as model:
        ids = [int(model.logits(model.tokenize("Hello"))[-1].argmax())]
        while len(ids) < 12:
            ids.append(int(model._session.context.window(ids[-1:]).argmax()))
        expected = "".join(model._session.tokenizer.pieces(ids))
        assert "".join(model.generate("Hello", max_tokens=12)) == expected
        first, second = model.generate("Hello", max_tokens=12), model.generate("Other", max_tokens=30)
        assert "".join(piece for piece in first if [next(second, None)]) == expected
