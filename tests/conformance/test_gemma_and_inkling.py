"""Gemma 4 and Inkling-2, whose seeded models have the real head sizes, against Transformers' logits."""

import numpy as np
import pytest

import strata_core as strata
from strata_core.api.model import engine_of
from strata_core.experts.policy import PolicyModel
from strata_core.experts.profiles.recording import Recording
from strata_core.models.architectures import read_network
from strata_core.util.errors import ModelFileError
from strata_core.weights.gguf_file import ModelFile
from support.make_oracles import IDS
from support.oracles import converted_models
from support.routing import transformers_oracle
from support.sequences import answer
from support.slots import check_slots

ORDER = [0, 1, *3 * [2, 3, 4, 5], 6, 7]  # in which the looped model's layers run
PROMPT = IDS.tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return converted_models(tmp_path_factory)


@pytest.fixture
def visits(monkeypatch):
    """Collects the layer and the experts of each visit that a profile records, which itself has a row for a layer."""
    seen = []
    monkeypatch.setattr(Recording, "add", lambda _, layer, ids, *rest: seen.append((layer, ids.copy())))
    return seen


def decoded(model, size):
    sequence, batches = engine_of(model).emptied(), (PROMPT[first : first + size] for first in range(0, len(IDS), size))
    return np.vstack([sequence.decode(batch, len(batch)).copy() for batch in batches])


def check(name, logits, visits, median, worst):
    count = len(ORDER) if name == "inkling2_loop" else len({layer for layer, _ in visits})
    routing = np.array([np.vstack([ids for _, ids in visits[place::count]]) for place in range(count)], np.int64)
    visits.clear()
    # A position's routing agrees only if it does at every visit, so the share is that of 4 layers, compounded.
    transformers_oracle(name, routing).check(logits, median, worst, agreeing=0.6 ** max(1, count / 4))


@pytest.mark.parametrize("name", ["gemma4", "inkling2_loop"])
def test_a_prompt_its_chunks_and_single_tokens_all_match(backend_name, folder, tmp_path, visits, settings, name):
    path = folder / f"{name}-F32.gguf"
    with strata.load(path, backend_name, max_context=len(IDS), expert_profile=tmp_path / "profile") as model:
        check(name, whole := model.logits(PROMPT), visits, median=2e-3, worst=6e-3)
        check(name, batched := decoded(model, 8), visits, median=2e-3, worst=6e-3)
    settings(PREFILL_STREAM_MIN=30)  # so that whole chunks are streamed, and the last is staged
    with strata.load(path, backend_name, "50%", 200, prefill=32) as model:
        assert np.array_equal(model.logits(PROMPT), whole)
        assert np.array_equal(decoded(model, 1 if backend_name == "cpu" else 7), batched)


def test_inkling_with_no_loop_matches(folder, tmp_path, visits):
    with strata.load(folder / "inkling2-F32.gguf", "cpu", max_context=len(IDS), expert_profile=tmp_path / "p") as model:
        check("inkling2", model.logits(PROMPT), visits, median=2e-3, worst=6e-3)


@pytest.mark.parametrize("name", ["gemma4", "inkling2_loop"])
def test_quantised_weights_and_an_8_bit_kv_cache_from_the_disk(folder, tmp_path, visits, name):
    """The oracle has the weights before they were rounded, which is most of the error."""
    path, options = folder / f"{name}-Q8_0.gguf", {"max_context": len(IDS), "kv": "int8"}
    with strata.load(path, "cpu", expert_profile=tmp_path / "profile", **options) as model:
        check(name, whole := model.logits(PROMPT), visits, median=0.1, worst=0.2)
        from_ram = decoded(model, 8)
    with strata.load(path, "cpu", 8, host_cache=8, **options) as model:
        assert np.array_equal(model.logits(PROMPT), whole)
        assert np.array_equal(decoded(model, 8), from_ram)


@pytest.mark.parametrize("name", ["gemma4", "inkling2_loop"])
def test_quantised_weights_on_tiles(tiles, backend_name, folder, tmp_path, visits, name):
    path = folder / f"{name}-Q8_0.gguf"
    with strata.load(path, backend_name, max_context=len(IDS), expert_profile=tmp_path / "profile") as model:
        check(name, model.logits(PROMPT), visits, median=0.1, worst=0.2)


@pytest.mark.parametrize("name", ["gemma4", "inkling2_loop"])
def test_a_reused_prefix_changes_no_bit(folder, name):
    first = np.random.default_rng(0).integers(200, size=200).tolist()
    longer = first[:197] + PROMPT[:30]
    with strata.load(folder / f"{name}-F32.gguf", "cpu", max_context=300) as model:
        expected = answer(model, longer, [5, 6])
        engine_of(model).emptied()
        answer(model, first, [5, 6])
        assert engine_of(model).sequence.reusable(longer) > 128
        assert np.array_equal(answer(model, longer, [5, 6]), expected)


def test_a_looped_layer_has_one_set_of_experts_and_the_policy_knows_when_it_runs(
    backend_name, folder, tmp_path, visits
):
    with strata.load(folder / "inkling2_loop-F32.gguf", backend_name, 24, 64, expert_profile=tmp_path / "p") as model:
        for token in PROMPT[:12]:
            engine_of(model).sequence.decode([token])
        table = check_slots(model)
    assert [layer for layer, _ in visits] == 12 * ORDER
    knowing, unknowing = PolicyModel(8, 8, 24, order=ORDER), PolicyModel(8, 8, 24)
    for place, (layer, ids) in enumerate(visits):
        knowing.visit(layer, ids, visit=ORDER[: place % len(ORDER)].count(layer))
        unknowing.visit(layer, ids)
    assert np.array_equal(table, knowing.slot_of)
    assert not np.array_equal(table, unknowing.slot_of)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("gemma4", "embedding_length_per_layer_input", 256, "per-layer embeddings"),
        ("gemma4", "attention.shared_kv_layers", 1, "shared_kv_layers"),
        ("inkling2_loop", "num_loops", 3, "num_loops"),
        ("inkling2", "vocab_size_unpadded", 209, "embeds only 208"),
        ("inkling2_loop", "loop.end", 5, "with its blocks of 2"),
        ("inkling2_loop", "loop.count", 1000, "1000 passes"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, name, key, value, message):
    file = ModelFile(folder / f"{name}-F32.gguf")
    file.metadata[f"{name}.{key}"] = value
    with pytest.raises(ModelFileError, match=message):
        read_network(file)
