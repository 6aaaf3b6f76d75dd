"""Whole small models, whose logits depend on their experts, against a float64 forward pass."""

import numpy as np
import pytest

import strata_core as strata
from strata_core.api.model import engine_of
from support.routing import position_errors, recorded_routing, reference_oracle
from support.tiny_models import write_model

IDS = np.random.default_rng(0).integers(256, size=45).tolist()
MIXED = {"": "Q4_K", "blk.1.ffn_down": "Q6_K", "attn_v": "Q6_K", "token_embd": "Q8_0", "output.weight": "Q6_K"}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "mixed.gguf", types=MIXED, shards=3)


# The weights' types, and the bounds on the relative error of the median position and of the worst.
PRECISIONS = {"F16": ({"": "F16"}, 2e-3, 5e-3), "BF16": ({"": "BF16"}, 2e-3, 5e-3), "mixed": (MIXED, 0.05, 0.1)}


@pytest.fixture
def profile(tmp_path):
    return tmp_path / "profile"


@pytest.mark.parametrize("architecture", ["qwen3moe", "granitemoe"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_logits_match_the_reference(backend_name, tmp_path, profile, architecture, precision):
    types, median, worst = PRECISIONS[precision]
    path = write_model(tmp_path / "m.gguf", architecture, types=types)
    with strata.load(path, backend_name, "25%", max_context=64, expert_profile=profile) as model:
        logits = model.logits(IDS)
    assert logits.dtype == np.float32
    reference_oracle(path, IDS, recorded_routing(profile)).check(logits, median, worst)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_fault_at_every_fourth_position_is_caught(tmp_path, profile, precision):
    types, median, worst = PRECISIONS[precision]
    path = write_model(tmp_path / "m.gguf", types=types)
    with strata.load(path, "cpu", max_context=64, expert_profile=profile) as model:
        logits = model.logits(IDS)
    routing = recorded_routing(profile)
    logits[3::4] *= 1 + 1.5 * worst
    with pytest.raises(AssertionError, match=r"the logits are wrong at \[ 3  7 11 "):
        reference_oracle(path, IDS, routing).check(logits, median, worst)

    # A router that is at fault, and a model that computes its choices exactly.
    routing[-1, 3::4] = (routing[-1, 3::4] + 1) % 16
    misrouted = reference_oracle(path, IDS, routing)
    with pytest.raises(AssertionError, match="rounding cannot explain"):
        misrouted.check(misrouted.logits, median, worst)


def decoded(model, window, prompt=13):
    context = engine_of(model).emptied()
    if prompt:
        context.prefill(IDS[:prompt])
    windows = (IDS[first : first + window] for first in range(prompt, len(IDS), window))
    return np.vstack([context.decode(ids, len(ids)).copy() for ids in windows])


def test_backends_agree(backend_name, mixed, profile):
    """They are compared in decoding, where every backend rounds activations in the same way."""
    with strata.load(mixed, backend_name, 12, expert_profile=profile) as model, strata.load(mixed, "cpu") as cpu:
        logits = decoded(model, 1, prompt=0)
        assert np.median(position_errors(logits, decoded(cpu, 1, prompt=0))) < 0.03
    reference_oracle(mixed, IDS, recorded_routing(profile)).check(logits, *PRECISIONS["mixed"][1:])


def test_no_cache_size_tier_chunk_or_batch_changes_a_bit(backend_name, mixed, profile, monkeypatch):
    with strata.load(mixed, backend_name, expert_profile=profile) as model:
        prompt, decode = model.logits(IDS), decoded(model, 1)
    oracle = reference_oracle(mixed, IDS, recorded_routing(profile)[:, len(IDS) :])
    oracle.check(decode, *PRECISIONS["mixed"][1:], first=13)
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
        engine_of(model).sequence.decode([1])
        (commands,) = engine_of(model).runner.executor.commands.recorded.values()
        assert commands.segments == segments


def test_greedy_text_follows_the_logits_even_if_the_model_is_used_in_between(backend_name, mixed):
    with strata.load(mixed, backend_name, 12) as model:
        ids = [int(model.logits(model.tokenize("Hello"))[-1].argmax())]
        while len(ids) < 12:
            ids.append(int(engine_of(model).sequence.decode(ids[-1:]).argmax()))
        expected = "".join(engine_of(model).tokenizer.pieces(ids))
        assert "".join(model.generate("Hello", max_tokens=12)) == expected
        first, second = model.generate("Hello", max_tokens=12), model.generate("Other", max_tokens=30)
        assert "".join(piece for piece in first if [next(second, None)]) == expected
