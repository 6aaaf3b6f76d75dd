"""Seeded Llama and Mixtral models, as llama.cpp's converter writes them, are held to Transformers.

In these files a token's text is its id in decimal, so the pieces that `generate` yields can be read as ids.
"""

import json
import re
import subprocess
import sys
from contextlib import ExitStack

import gguf
import numpy as np
import pytest

import strata_core as strata
from support.gguf_files import write_gguf
from support.make_oracles import IDS, MODELS, seeded_model
from support.oracles import converted_models, import_oracle
from support.routing import position_errors, recorded_routing, transformers_oracle

DENSE = ["llama", "llama3"]  # the second has tied embeddings and rope_freqs.weight
PROMPT = IDS.tolist()
MEDIAN, WORST = 2e-3, 6e-3  # of the positions' relative errors, with F32 weights
CPU = ("--backend", "cpu")
GREEDY = (*CPU, "--temperature", 0, "-n", 12)
NO_EXPERTS = "has no routed experts"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return converted_models(tmp_path_factory)


@pytest.fixture
def dense(folder):
    return folder / "llama-F32.gguf"


@pytest.fixture
def mixtral(folder):
    return folder / "mixtral-F32.gguf"


@pytest.fixture
def profile(tmp_path):
    return tmp_path / "profile"


def dense_logits(name, ids):
    return seeded_model(*MODELS[name])(import_oracle("torch").tensor([ids])).logits[0].numpy()


def check_dense(name, logits, median=MEDIAN, worst=WORST):
    errors = position_errors(logits, dense_logits(name, PROMPT))
    assert np.median(errors) < median
    assert (errors < worst).all(), f"the logits are wrong at {np.flatnonzero(~(errors < worst))}"


def generated(model, prompt, count):
    ids = [int(piece) for piece in model.generate(prompt, count)]
    assert len(ids) == count
    return ids


def check_greedy(ids, logits):
    """Each id must be the oracle's choice, or as near to it as rounding explains. Row i of `logits` predicts ids[i]."""
    shortfalls = (logits.max(axis=1) - logits[np.arange(len(ids)), ids]) / logits.std(axis=1)
    assert (shortfalls < 2 * WORST).all(), f"the tokens are wrong at {np.flatnonzero(shortfalls >= 2 * WORST)}"


def rewritten(source, path, metadata=None, tensors=None):
    """Copies an F32 file with changes. None removes a key or a tensor."""
    reader = gguf.GGUFReader(source)
    keys = {key: field.contents() for key, field in reader.fields.items() if key.startswith(("llama.", "tokenizer."))}
    stored = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    return write_gguf(path, "llama", keys | (metadata or {}), stored | (tensors or {}))


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.any_width
def test_a_dense_prefill_matches_whole_and_in_chunks(backend_name, folder, name):
    with strata.load(folder / f"{name}-F32.gguf", backend_name, max_context=len(PROMPT)) as model:
        check_dense(name, whole := model.logits(PROMPT))
    with strata.load(folder / f"{name}-F32.gguf", backend_name, max_context=200, prefill=17) as model:
        assert np.array_equal(model.logits(PROMPT), whole)


@pytest.mark.parametrize("name", DENSE)
def test_dense_decoding_chooses_transformers_tokens(backend_name, folder, name):
    """A seeded model soon repeats itself, so ten short answers cover the positions in place of one long one."""
    with strata.load(folder / f"{name}-F32.gguf", backend_name, max_context=128) as model:
        for length in range(1, len(PROMPT), 9):
            ids = generated(model, PROMPT[:length], 10)
            check_greedy(ids, dense_logits(name, PROMPT[:length] + ids[:-1])[length - 1 :])


@pytest.mark.any_width
def test_mixtrals_prefill_matches_whole_and_in_chunks_through_a_small_cache(backend_name, mixtral, profile):
    with strata.load(mixtral, backend_name, max_context=len(PROMPT), expert_profile=profile) as model:
        whole = model.logits(PROMPT)
    routing = recorded_routing(profile)
    transformers_oracle("mixtral", routing).check(whole, MEDIAN, WORST)
    with strata.load(mixtral, backend_name, "50%", 200, prefill=17) as model:
        assert np.array_equal(model.logits(PROMPT), whole)


def test_mixtrals_decoding_chooses_transformers_tokens_with_any_cache(backend_name, mixtral, profile):
    prompt = PROMPT[:30]
    with strata.load(mixtral, backend_name, max_context=128, expert_profile=profile) as model:
        ids = generated(model, prompt, 60)
    routing = recorded_routing(profile)
    oracle = transformers_oracle("mixtral", routing, prompt + ids[:-1])
    check_greedy(ids, oracle.logits[len(prompt) - 1 :])
    assert oracle.routing_errors().max() < 2 * WORST
    with strata.load(mixtral, backend_name, "50%", 128) as model:
        assert generated(model, prompt, 60) == ids
        assert model.stats.hits > 0 < model.stats.evictions


@pytest.mark.parametrize("name", DENSE)
def test_quantised_dense_weights(backend_name, folder, name):
    """The oracle has the weights before they were rounded, which is most of the error."""
    with strata.load(folder / f"{name}-Q8_0.gguf", backend_name, max_context=len(PROMPT)) as model:
        check_dense(name, model.logits(PROMPT), median=0.05, worst=0.12)


def test_both_checks_notice_when_rope_freqs_is_left_out(folder, tmp_path):
    path = rewritten(folder / "llama3-F32.gguf", tmp_path / "unscaled.gguf", tensors={"rope_freqs.weight": None})
    with strata.load(path, "cpu", max_context=len(PROMPT)) as model:
        errors = position_errors(model.logits(PROMPT), dense_logits("llama3", PROMPT))
        ids = generated(model, PROMPT[:60], 10)
    assert errors[0] < WORST  # position 0 is not rotated
    assert np.median(errors) > 10 * WORST
    with pytest.raises(AssertionError, match="the tokens are wrong"):
        check_greedy(ids[1:], dense_logits("llama3", PROMPT[:60] + ids[:-1])[60:])


def test_attention_biases_are_added_and_mlp_biases_are_refused(backend_name, folder, tmp_path):
    biased = folder / "llama-biases-F32.gguf"
    with pytest.raises(strata.StrataError, match=r"'blk\.0\.ffn_down\.bias', which is not supported"):
        strata.load(biased, backend_name)
    dropped = dict.fromkeys(f"blk.{layer}.ffn_{name}.bias" for layer in range(2) for name in ("gate", "up", "down"))
    oracle = seeded_model(*MODELS["llama-biases"])
    for name, parameter in oracle.named_parameters():
        if ".mlp." in name and name.endswith(".bias"):
            parameter.zero_()
    expected = oracle(import_oracle("torch").tensor([PROMPT])).logits[0].numpy()
    path = rewritten(biased, tmp_path / "attention.gguf", tensors=dropped)
    with strata.load(path, backend_name, max_context=len(PROMPT)) as model:
        assert position_errors(model.logits(PROMPT), expected).max() < WORST


def test_a_dense_model_with_a_hadamard_transform_folded_in_is_refused(dense, tmp_path):
    """Only the metadata shows it, so the weights would load and give nonsense."""
    with pytest.raises(strata.StrataError, match="Hadamard"):
        strata.load(rewritten(dense, tmp_path / "folded.gguf", {"prism.hadamard.version": 1}), "cpu")


def test_an_unknown_vocabulary_refuses_text_but_ids_work(mixtral, tmp_path, command, refusal):
    path = rewritten(mixtral, tmp_path / "unigram.gguf", {"tokenizer.ggml.model": "t5"})
    with strata.load(mixtral, "cpu", max_context=128) as model:
        logits, ids = model.logits(PROMPT), generated(model, [5, 6, 7], 12)
    with strata.load(path, "cpu", max_context=128) as model:
        assert np.array_equal(model.logits(PROMPT), logits)
        with pytest.raises(strata.StrataError, match="tokenizer 't5' is not supported"):
            model.tokenize("Hello")
    assert "tokenizer 't5' is not supported" in refusal("run", path, "-p", "Hello", *GREEDY)
    assert re.findall(r"\d+", command("run", path, "--ids", "5,6,7", *GREEDY).out) == list(map(str, ids))


def test_a_dense_model_takes_any_expert_cache_and_its_stats_stay_zero(backend_name, dense):
    results = []
    for expert_cache in "auto", 1, 600, "25%", "1KiB", "4096GiB":
        with strata.load(dense, backend_name, expert_cache, 32) as model:
            results.append(generated(model, PROMPT[:20], 4))
            stats = model.stats
            assert (stats.hits, stats.misses, stats.evictions, stats.hit_rate) == (0, 0, 0, 0)
            assert stats.bytes_by_tier == dict.fromkeys(["cache", "mapping", "host_cache", "disk"], 0)
    assert results == [results[0]] * len(results)


def test_a_dense_model_still_refuses_a_malformed_expert_cache(dense):
    with pytest.raises(strata.StrataError, match="plenty"):
        strata.load(dense, "cpu", "plenty")


def test_what_needs_experts_says_that_a_dense_model_has_none(dense, mixtral, profile, tmp_path, refusal):
    with strata.load(mixtral, "cpu", max_context=len(PROMPT), expert_profile=profile) as model:
        model.logits(PROMPT)
    unwritten = tmp_path / "unwritten"
    for call, options in (
        (strata.open_experts, {}),
        (strata.load, {"expert_profile": unwritten}),
        (strata.load, {"warm_from": profile}),
    ):
        with pytest.raises(strata.StrataError, match=rf"\A.*{NO_EXPERTS}.*\Z"):
            call(dense, "cpu", **options)
    assert NO_EXPERTS in refusal("profile", dense, "--ids", "5,6,7", *CPU)
    assert NO_EXPERTS in refusal("run", dense, "--ids", "5,6,7", "--expert-profile", unwritten, *GREEDY)
    assert NO_EXPERTS in refusal("run", dense, "--ids", "5,6,7", "--warm-from", profile, *GREEDY)
    assert not unwritten.exists()


def test_run_answers_with_a_dense_model(dense, command):
    with strata.load(dense, "cpu", max_context=32) as model:
        expected = "".join(model.generate("31415", 12, chat=True))
    printed = command("run", dense, "-p", "31415", *GREEDY)
    assert printed.out == expected + "\n"
    assert "expert hits" not in printed.err


def test_bench_times_a_dense_model(dense, command):
    words = "bench", dense, "--workloads", "decode,window4,prompt158", "--decode-steps", 8, *CPU
    report = json.loads(command(*words, "--json").out)
    assert report["cache_bytes"] == 0
    assert list(report["workloads"]) == ["decode", "window4", "prompt158"]
    assert all(result["value"] > 0 == result["hit_rate"] for result in report["workloads"].values())
    assert "tok/s" in command(*words).out


def test_inspect_plans_a_dense_model(dense, command):
    report = json.loads(command("inspect", dense, "--vram", "8GiB", "--json").out)
    assert report["support"]["load"]["supported"]
    assert (report["plan"]["for"], report["plan"]["cache_bytes"], report["plan"]["cache_slots"]) == ("load", 0, 0)
    assert sum(report["plan"]["device_bytes"].values()) > report["tensor_bytes"] / 2
    assert "plan for load" in command("inspect", dense, "--vram", "8GiB").out
    assert report["experts"] is None
    assert NO_EXPERTS in report["support"]["open_experts"]["reason"]


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's own
def test_serve_answers_with_a_dense_model(dense):
    import openai  # a GPU machine can run the rest of this file without it

    with strata.load(dense, "cpu", max_context=32) as model:
        expected = "".join(model.generate("31415", 12, chat=True))
    words = [sys.executable, "-m", "strata_core", "serve", dense, "--port", "0", "--max-context", "32", *CPU]
    with ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(words, stderr=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        url = next(line for line in process.stderr if line.startswith("serving")).split()[-1]
        client = stack.enter_context(openai.OpenAI(base_url=url, api_key="none", max_retries=0))
        messages = [{"role": "user", "content": "31415"}]
        reply = client.chat.completions.create(model="", messages=messages, max_tokens=12, temperature=0)
        assert reply.choices[0].message.content == expected
        assert client.get(url.removesuffix("/v1") + "/metrics", cast_to=str)
        process.terminate()
        assert process.wait(60) == 0
