"""Everything that each release offered still works. Additions pass, and a removal or a change fails.

These tests import no internal module, so they hold however the package is arranged. record.py wrote the folders.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import strata_core as strata
from release import observe
from support.oracles import import_oracle

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
# CPUs sum in different orders, which moves a few of the activations' 8-bit codes.
LOGITS_TOLERANCE = 0.04


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request, tmp_path):
    with observe.clean_environment(tmp_path):
        yield request.param


@pytest.fixture
def surface(folder):
    return json.loads((folder / "surface.json").read_text())


@pytest.fixture
def values(folder):
    return json.loads((folder / "values.json").read_text())


def assert_kept(released, current):
    lost = list(observe.differences(released, current))
    assert not lost, "\n".join(lost)


def test_the_first_release_is_here():
    assert "e2ab02f" in [folder.name for folder in RELEASES]


def test_additions_pass_and_nothing_else_does():
    released = {"flags": {"--kv": ["f16", "int8"], "-n": 1}}
    assert_kept(released, {"flags": {"--kv": ["f16", "fp8", "int8"], "-n": 1, "-m": 1}, "more": 0})
    for flags in {"--kv": ["f16"], "-n": 1}, {"--kv": ["f16", "int8"], "-n": 2}, {"--kv": ["f16", "int8"]}, None:
        assert len(list(observe.differences(released, {"flags": flags}))) == 1


def test_python_names(folder, surface):
    """The default context has become the model's own. Any number that a program gives still works."""
    names = json.dumps(surface["strata_core"]).replace("keyword 3 = 8192", "keyword 3 = 'auto'")
    assert_kept(json.loads(names), observe.python_names(folder / "model.gguf"))


def test_names_for_pytorch(surface):
    import_oracle("transformers")
    assert_kept(surface["strata_core.torch"], observe.torch_names())


def test_commands_and_flags(surface):
    assert_kept(surface["flags"], {command: observe.flags(command) for command in surface["flags"]})


def test_keys_of_json_reports(folder, surface, tmp_path):
    assert_kept(surface["reports"], {line: observe.report_keys(line, folder, tmp_path) for line in surface["reports"]})


def test_routes_replies_and_metrics(folder, surface):
    """Two refusals have become answers, so their errors are looked for in the requests that still get them."""
    server = json.loads(
        json.dumps(surface["server"])
        .replace('"nothing": 1', '"mirostat": 1')
        .replace("error.param = nothing", "error.param = mirostat")
        .replace("error.param = max_tokens", "error.param = prompt")
    )
    server["overflow"]["request"]["body"]["prompt"] = [1] * 40000
    with observe.serving(folder / "model.gguf") as running:
        replies = {name: observe.reply(running, **kept["request"]) for name, kept in server.items()}
    assert_kept({name: kept["reply"] for name, kept in server.items()}, replies)


def test_variables_take_their_values_without_a_warning(folder, surface, tmp_path):
    """Each run sets all of them, to the next of their values."""
    switches = {"false": "0", "off": "0", "true": "1", "ON": "1"}
    listed = {key.partition(":")[0] for key in surface["reports"]["defaults --json"]}
    for architecture, accepted in surface["variables"].items():
        for turn in range(max(map(len, accepted.values()))):
            given = {name: texts[turn % len(texts)] for name, texts in accepted.items()}
            given = {name: text.format(folder=folder, scratch=tmp_path) for name, text in given.items()}
            report = observe.defaults(architecture, given)
            assert_kept(
                {name: (switches.get(text, text), "environment") for name, text in given.items() if name in listed},
                {name: (str(row["value"]), row["source"]) for name, row in report.items()},
            )


def test_a_converted_model(folder, values):
    kept = values["model.gguf"]
    with strata.load(folder / "model.gguf", max_context=64) as model:
        assert model.tokenize(kept["text"]) == kept["tokens"]
        errors = np.linalg.norm(model.logits(kept["ids"]) - kept["logits"], axis=1)
    assert (errors / np.linalg.norm(kept["logits"], axis=1)).max() < LOGITS_TOLERANCE


@pytest.mark.parametrize("name", ["profile.bin", "hotlist.txt"])
def test_a_profile_or_a_hotlist_fills_the_cache(folder, values, name):
    assert observe.warmed_experts(folder / "model.gguf", folder / name) == values[name]["warms"]


def test_a_profile_is_replayed(folder, values):
    kept = values["profile.bin"]["report"]
    report = json.loads(observe.run("profile {folder}/profile.bin --sizes 2,4,6 --json", folder=folder))
    for released, current in zip(kept.pop("sizes"), report["sizes"], strict=True):
        assert_kept(released, current)
    assert_kept(kept, report)


@pytest.mark.parametrize("name", ["tuned.toml", "kernels.toml"])
def test_a_table_of_settings(folder, values, name):
    assert_kept(values[name], observe.defaults("cpu", {"STRATA_TUNED": str(folder / name)}))


def test_a_score_log_compares_with_one_of_today(folder, values, tmp_path):
    os.environ["STRATA_LOGPOS"] = str(today := tmp_path / "scores.tsv")  # `folder` restores the environment
    with strata.load(folder / "model.gguf", max_context=64) as model:
        model.logits(values["model.gguf"]["ids"])
    line, kept = "perplexity --compare {folder}/scores.tsv {today} --json", values["scores.tsv"]
    report = json.loads(observe.run(line, folder=folder, today=today))
    assert report["positions"] == kept["positions"]
    assert report["files"][0]["perplexity"] == pytest.approx(kept["perplexity"], rel=1e-9)
    assert report["files"][1]["perplexity"] == pytest.approx(kept["perplexity"], rel=LOGITS_TOLERANCE)


@pytest.mark.parametrize("variable", ["STRATA_EXPERT_HOTLIST", "DS4_EXPERT_HOTLIST"])
def test_a_hotlist_is_still_written(folder, values, tmp_path, variable):
    os.environ[variable] = str(today := tmp_path / "hotlist.txt")
    with strata.load(folder / "model.gguf", max_context=64) as model:
        model.logits(values["model.gguf"]["ids"])
    assert today.read_text().splitlines()[0] == (folder / "hotlist.txt").read_text().splitlines()[0]
