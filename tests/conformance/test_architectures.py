"""Small seeded Transformers models, as llama.cpp's converter writes them, against Transformers' own logits."""

import itertools
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import strata_core as strata
from strata_core.api.model import engine_of
from strata_core.engine.drafters import MtpDrafter
from strata_core.engine.executor import Executor, LostStepError
from strata_core.engine.logits import Logits
from strata_core.engine.sampler import Sampling
from strata_core.engine.sequence import Sequence
from strata_core.kv.cache import SequenceCache
from strata_core.models.architectures import read_network
from strata_core.util.errors import ModelFileError
from strata_core.weights.gguf_file import ModelFile
from strata_core.weights.reference import dequantise
from support.oracles import converted_models
from support.routing import position_errors, recorded_routing, transformers_oracle
from support.sequences import answer

ARCHITECTURES = ["qwen3moe", "gpt-oss", "qwen35moe", "qwen4exp"]
RECURRENT = ARCHITECTURES[2:]
MORE_ARCHITECTURES = ["qwen3next", "glm4moe", "minimax-m2"]  # with no cache or state that the others lack
DENSE = ["qwen3", "qwen35", "gemma4-dense"]
PAST_THE_BUDGET = 43  # the first position at which the indexer leaves a group out; gpt-oss's window is shorter
WORST = 6e-3  # the relative error of any position, with F32 weights
# Here Transformers' own logits move up to 14 times as far as at the median position when the weights are perturbed.
ILL_CONDITIONED = {"qwen35moe": [10]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return converted_models(tmp_path_factory)


def oracle(folder, name):
    with np.load(folder / f"{name}.npz") as saved:
        return saved["ids"].tolist(), saved["logits"]


@pytest.fixture
def profile(tmp_path):
    return tmp_path / "profile"


def check(name, logits, routing, median, worst):
    """Bounds every position. Returns the larger of the median errors before the budget and after it."""
    routed = transformers_oracle(name, routing)
    bounds = np.full(len(logits), worst)
    bounds[ILL_CONDITIONED.get(name, [])] *= 5
    routed.check(logits, median, bounds)
    larger = max(map(np.median, np.split(position_errors(logits, routed.logits), [PAST_THE_BUDGET])))
    assert larger < median
    return larger


def decoded(model, ids, size):
    context, windows = engine_of(model).emptied(), (ids[first : first + size] for first in range(0, len(ids), size))
    return np.vstack([context.decode(window, len(window)).copy() for window in windows])


def generated(model, prompt, count, **sampling):
    return list(engine_of(model).continuation(prompt, count, Sampling(**sampling), frozenset()))


@pytest.mark.parametrize("name", ARCHITECTURES + MORE_ARCHITECTURES)
@pytest.mark.any_width
def test_a_prompt_its_chunks_and_single_tokens_all_match(backend_name, folder, profile, name):
    ids, _ = oracle(folder, name)
    with strata.load(folder / f"{name}-F32.gguf", backend_name, max_context=len(ids), expert_profile=profile) as model:
        whole, single = model.logits(ids), decoded(model, ids, 1)
    for logits, routing in zip((whole, single), np.split(recorded_routing(profile), 2, axis=1), strict=True):
        check(name, logits, routing, median=2e-3, worst=WORST)
    with strata.load(folder / f"{name}-F32.gguf", backend_name, "50%", 200, prefill=17) as model:
        assert np.array_equal(model.logits(ids), whole)
        assert np.array_equal(decoded(model, ids, 7), single)


@pytest.mark.parametrize("name", DENSE)
def test_a_dense_models_prompt_and_single_tokens_match(backend_name, folder, name):
    ids, expected = oracle(folder, name)
    with strata.load(folder / f"{name}-F32.gguf", backend_name, max_context=len(ids)) as model:
        for logits in model.logits(ids), decoded(model, ids, 1):
            errors = position_errors(logits, expected)
            assert np.median(errors) < 2e-3 and errors.max() < WORST


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_fault_at_every_fourth_position_is_caught(folder, profile, name):
    ids, expected = oracle(folder, name)
    with strata.load(folder / f"{name}-F32.gguf", "cpu", max_context=len(ids), expert_profile=profile) as model:
        logits = model.logits(ids)
    logits[3::4] *= 1.01
    assert np.median(position_errors(logits, expected)) < 2e-3
    with pytest.raises(AssertionError, match=r"the logits are wrong at \[ 3  7 11 "):
        check(name, logits, recorded_routing(profile), median=2e-3, worst=WORST)


def test_experts_from_a_poor_group_are_caught(folder, profile):
    ids, _ = oracle(folder, "glm4moe")
    with strata.load(folder / "glm4moe-F32.gguf", "cpu", max_context=len(ids), expert_profile=profile) as model:
        model.logits(ids)
    routing = recorded_routing(profile)
    assert transformers_oracle("glm4moe", routing).group_errors.max() < 2 * WORST
    routing[-1] = (routing[-1] + 4) % 12  # the same places in the next of the three groups
    assert np.mean(transformers_oracle("glm4moe", routing).group_errors > 0.3) > 0.5


@pytest.mark.parametrize("name", ARCHITECTURES[1:] + MORE_ARCHITECTURES)
def test_quantised_weights_on_tiles(tiles, backend_name, folder, profile, name):
    """The oracle has the weights before they were rounded, which is most of the error."""
    ids, _ = oracle(folder, name)
    with strata.load(folder / f"{name}-Q8_0.gguf", backend_name, max_context=len(ids), expert_profile=profile) as model:
        logits = model.logits(ids)
    check(name, logits, recorded_routing(profile), median=0.1, worst=0.15)


def test_int8_tiles_may_tip_a_near_tie_between_groups(tiles, backend_name, folder, profile, settings):
    """At token 18 of the last layer, two groups score 1.294 and 1.300."""
    settings(TILE_TYPE="int8")
    test_quantised_weights_on_tiles(tiles, backend_name, folder, profile, "glm4moe")


def test_quantised_weights_from_the_disk(backend_name, folder, profile):
    (ids, _), path = oracle(folder, "qwen4exp"), folder / "qwen4exp-Q8_0.gguf"
    with strata.load(path, backend_name, max_context=len(ids), expert_profile=profile) as model:
        from_ram = decoded(model, ids, 8)
    check("qwen4exp", from_ram, recorded_routing(profile), median=0.05, worst=0.08)
    with strata.load(path, backend_name, 8, len(ids), host_cache=8) as model:
        assert np.array_equal(decoded(model, ids, 8), from_ram)


def test_the_indexers_groups_are_the_files_or_else_assumed_aloud(folder, monkeypatch, caplog):
    ids, expected = oracle(folder, "qwen4exp")

    def error(ratios, context):
        caplog.clear()

        def given(file, key, length=None, usual=ModelFile.integers):
            return ratios if "ratios" in key else usual(file, key, length)

        with monkeypatch.context() as patch:
            patch.setattr(ModelFile, "integers", given)
            with strata.load(folder / "qwen4exp-F32.gguf", "cpu", max_context=context) as model:
                return np.abs(model.logits(ids[:context]) - expected[:context]).max(), "is assumed" in caplog.text

    exact = pytest.approx(0, abs=2e-3)
    assert error([0, 0, 0, 0], len(ids)) == (exact, True)
    assert error([0, 0, 4, 0], len(ids)) == (exact, False)
    assert error([0, 0, 0, 0], PAST_THE_BUDGET) == (exact, False)
    assert error([0, 0, 8, 0], len(ids))[0] > 0.05


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_model_resumes_only_from_a_state_that_it_had(folder, name):
    ids, _ = oracle(folder, name)
    first, longer, other = ids[:30], ids[:27] + ids[40:70], ids[:10] + ids[50:80]
    with strata.load(folder / f"{name}-F32.gguf", "cpu", max_context=80) as model:
        expected = {}
        for prompt in first, longer, other:
            engine_of(model).emptied()
            expected[len(prompt)] = answer(model, prompt, [5, 6])
        engine_of(model).emptied()
        for prompt, reused in (first, 0), (first, 22), (longer, 22), (longer, 49), (other, 0), (first, 22):
            assert engine_of(model).sequence.reusable(prompt) == reused
            assert np.array_equal(answer(model, prompt, [5, 6]), expected[len(prompt)])
        model.logits(other[::-1])
        assert engine_of(model).sequence.reusable(other[::-1]) == 0


@pytest.mark.parametrize("draft", ["off", "mtp"])
def test_a_generation_outlives_a_step_that_spoilt_its_recurrent_state(folder, monkeypatch, draft):
    prompt, run, windows = oracle(folder, "mtp")[0][:30], Executor.run, itertools.count()

    def stalling(executor, program, *sizes, **options):
        run(executor, program, *sizes, **options)
        if program.has_experts and not program.is_prefill and next(windows) in (3, 10):
            raise LostStepError

    with strata.load(folder / "mtp-F32.gguf", "cpu", max_context=64, draft=draft) as model:
        text = generated(model, prompt, 20, temperature=1, seed=3)
        monkeypatch.setattr(Executor, "run", stalling)
        assert generated(model, prompt, 20, temperature=1, seed=3) == text
        assert next(windows) > 20


@pytest.mark.parametrize("name", ["gpt-oss", "qwen4exp", "glm4moe", "gemma4", "inkling2_loop", "deepseek4"])
def test_drafts_that_are_partly_wrong_change_no_token(backend_name, folder, monkeypatch, name):
    prompt, path, rng = oracle(folder, name)[0][:30], folder / f"{name}-F32.gguf", np.random.default_rng(0)
    with strata.load(path, backend_name, max_context=64) as model:
        text = prompt + generated(model, prompt, 35, temperature=1, seed=3)

    def guess(lookup, most):
        following = text[len(lookup._history) :][: min(most, rng.integers(8))]
        return [token if rng.random() < 0.7 else 0 for token in following]

    monkeypatch.setattr("strata_core.engine.drafters.LookupDrafter.draft", guess)
    with strata.load(path, backend_name, 12, 64, draft="lookup", ssd_streaming=True) as model:
        assert prompt + generated(model, prompt, 35, temperature=1, seed=3) == text
        assert 0 < engine_of(model).scheduler.accepted < engine_of(model).scheduler.drafted


@pytest.mark.parametrize(
    ("name", "path", "head"),
    [
        ("mtp", "mtp-F32.gguf", None),
        ("mtp", "apart", None),
        ("qwen35moe-mtp", "qwen35moe-mtp-F32.gguf", None),
        ("qwen35moe-mtp", "qwen35moe-F32.gguf", "qwen35moe-head.gguf"),
        ("qwen35-mtp", "qwen35-mtp-F32.gguf", None),
    ],
)
def test_the_mtp_heads_logits_match_after_a_prompt_a_rejection_and_its_own_drafts(
    backend_name, folder, name, path, head
):
    (ids, expected), rows, read = oracle(folder, name), [], 30
    drafting = {"draft_model": folder / head} if head else {"draft": "mtp"}
    with strata.load(folder / path, backend_name, "50%", 100, prefill=17, **drafting) as model:
        (context := engine_of(model).emptied()).prefill(ids[:read])
        while read < 89:
            rows.append(context.draft(ids[read : read + 1]) - expected[read])
            context.draft([ids[read], 5])
            right = min(1 + read % 5, 89 - read)
            Sequence.decode_batch(batch := {context: [*ids[read : read + right], 9, 9]})
            Sequence.reject(batch, [2])
            read += right
        rows += [context.draft(ids[read:end]) - expected[end - 1] for end in range(90, 94)]
    errors = np.linalg.norm(rows, axis=1) / np.linalg.norm(expected, axis=1).mean()
    assert np.median(errors[:-3]) < 2e-3 > np.median(errors[-3:])
    # A profile omits the head's routing. But no router that these rows depend on is within 9e-4 of a tie in the oracle.
    assert errors.max() < WORST


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_drafting_by_the_mtp_head_changes_no_token(backend_name, folder, settings, tmp_path, temperature):
    """A seeded head is right only by chance, so the vocabulary is cut down to three."""
    prompt, path = oracle(folder, "mtp")[0][:30], shutil.copy(folder / "mtp-F32.gguf", tmp_path)
    with ModelFile(path) as file:
        head = file.tensor("output.weight")
        weights = np.memmap(path, np.float32, "r+", head.offset, head.shape)
    weights[:3], weights[3:] = 20 * np.vstack([weights[:2], -weights[:2].sum(axis=0)]), 0
    weights.flush()
    with strata.load(path, backend_name, max_context=53) as model:
        text = generated(model, prompt, 24, temperature=temperature, seed=1)
    settings(DRAFT_CONFIDENCE=90, PREFILL_STREAM_MIN=8)
    options = {"ssd_streaming": not temperature, "expert_profile": tmp_path / "profile"}
    with strata.load(path, backend_name, 12, 53, draft="mtp", **options) as model:
        assert generated(model, prompt, 24, temperature=temperature, seed=1) == text
        assert 0 < engine_of(model).scheduler.accepted < engine_of(model).scheduler.drafted


def test_an_mtp_draft_ends_when_its_chance_is_too_low():
    logits = Logits(None, SequenceCache(64, "f16"), 4)

    def launch_draft(ids):
        logits.read = lambda _: np.log(np.roll(np.float32([[0.8, 0.15, 0.05, 1e-30]]), len(ids)))

    context = SimpleNamespace(launch_draft=launch_draft)
    assert [MtpDrafter([9], context, logits, least).draft(9) for least in (0.9, 0.7, 0.5)] == [[], [1], [1, 2, 3]]
    assert [len(MtpDrafter([9], context, logits, 0).draft(most)) for most in (0, 2, 9)] == [0, 2, 7]


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_qwen35s_mtp_head_changes_no_token(backend_name, folder, settings, name):
    prompt, path = oracle(folder, name)[0][:30], folder / f"{name}-F32.gguf"
    with strata.load(path, backend_name, max_context=64) as model:
        text = generated(model, prompt, 12, temperature=1, seed=1)
    settings(DRAFT_CONFIDENCE=0)
    with strata.load(path, backend_name, 12, 64, draft_model=folder / f"{name}-head.gguf", ssd_streaming=True) as model:
        assert generated(model, prompt, 12, temperature=1, seed=1) == text
        assert engine_of(model).scheduler.drafted


def test_a_missing_or_unfit_mtp_head_is_refused(folder):
    with pytest.raises(ModelFileError, match="has no MTP head"):  # though another architecture's lies beside it
        strata.load(folder / "qwen35moe-F32.gguf", draft="mtp")
    with pytest.raises(ModelFileError, match="its architecture is 'qwen35'"):
        strata.load(folder / "qwen35moe-F32.gguf", draft_model=folder / "qwen35-head.gguf")
    with pytest.raises(ModelFileError, match="no head that follows 4 layers"):
        strata.load(folder / "qwen35-F32.gguf", draft_model=folder / "qwen35-F32.gguf")
    with pytest.raises(strata.StrataError, match="cannot go with draft lookup"):
        strata.load(folder / "qwen35-F32.gguf", draft="lookup", draft_model=folder / "qwen35-head.gguf")


def test_keys_and_values_in_8_bits(backend_name, folder, profile):
    (ids, _), path, sizes = oracle(folder, "qwen3moe"), folder / "qwen3moe-F32.gguf", {}
    for kv in "f16", "int8":
        with strata.load(path, backend_name, max_context=len(ids), kv=kv, expert_profile=profile) as model:
            sizes[kv] = engine_of(model).backend.memory.taken()[f"keys and values for {len(ids)} tokens"]
            logits = decoded(model, ids, 8)
    assert sizes["int8"] / sizes["f16"] == 17 / 32
    assert check("qwen3moe", logits, recorded_routing(profile), median=0.02, worst=0.02) > 2e-3


def test_a_gated_residual_opens_from_merged_tensors(folder):
    path, state = folder / "qwen4exp-F32.gguf", np.random.default_rng(0).standard_normal((2, 4, 64))
    with ModelFile(path) as file:
        tensors = (file.tensor(f"blk.0.hc_ffn_{part}.weight") for part in ("norm", "down_inject", "up"))
        norm, merged, up = (dequantise(tensor.data, tensor.type) for tensor in tensors)
    with (
        strata.GatedResidual.from_gguf(path, "blk.0.hc_ffn", backend="cpu") as opened,
        strata.GatedResidual(norm, merged[:-4], up, merged[-4:], backend="cpu") as made,
    ):
        assert all(map(np.array_equal, opened.read(state), made.read(state)))


@pytest.mark.parametrize(
    "name", [*ARCHITECTURES[1:], *MORE_ARCHITECTURES, "gemma4", "inkling2_loop", "deepseek-v2", "deepseek-v3"]
)
def test_damaged_metadata_is_refused_or_harmless(folder, name):
    refused, whole = 0, ModelFile(folder / f"{name}-F32.gguf")
    for key in [key for key in whole.metadata if key.startswith(whole.architecture)]:
        for value in None, 0, 3, -1, 1 << 40, 0.5, "text", np.array([1 << 62], np.uint64), np.arange(-1, 3):
            file = ModelFile(folder / f"{name}-F32.gguf")
            file.metadata[key] = value
            if value is None:
                del file.metadata[key]
            try:
                read_network(file)
            except ModelFileError:
                refused += 1
    assert refused > 80


def test_only_layers_that_have_an_mtp_heads_tensors_are_passed_over(folder):
    assert list(read_network(ModelFile(folder / "mtp-F32.gguf")).experts.layers) == [0, 1, 2, 3]
    file = ModelFile(folder / "qwen35moe-F32.gguf")
    file.metadata["qwen35moe.nextn_predict_layers"] = 1
    assert list(read_network(file).experts.layers) == [0, 1, 2, 3]


def test_an_indexer_and_an_mtp_head_grow_past_the_first_pages(backend_name, folder, monkeypatch):
    path, prompt = folder / "mtp-F32.gguf", np.random.default_rng(0).integers(200, size=120).tolist()
    with strata.load(path, backend_name, max_context=300) as model:
        expected = generated(model, prompt, 100, temperature=1, seed=3)
    monkeypatch.setattr("strata_core.engine.context_plan.USUAL_CONTEXT", 64)
    monkeypatch.setattr("strata_core.engine.page_supply._BLOCK_BYTES", 1)
    monkeypatch.setenv("STRATA_DRAFT_CONFIDENCE", "0")
    with strata.load(path, backend_name, max_context=5000, draft="mtp", prefill=32) as model:
        generated(model, prompt[::-1] * 2, 1)
        assert generated(model, prompt, 100, temperature=1, seed=3) == expected
        assert (
            engine_of(model).scheduler.drafted > 100
            and engine_of(model).backend.memory.taken()["further keys and values"]
        )
