"""`strata profile`, end to end on the CPU backend."""

import io
import json
import re
from xml.etree import ElementTree

import pytest

import strata_core as strata
from strata_core.api.model import engine_of
from strata_core.cli.main import main
from strata_core.cli.speed_estimate import SpeedEstimate, Timing
from strata_core.cli.stopwatch import Stopwatch
from strata_core.experts.profiles.ranking import saved_profile
from support.tiny_models import write_model

CPU = ("--backend", "cpu")
TEXT = "The quick brown fox jumps over the lazy dog, and then does so again and again. " * 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "fox.profile"
    assert main(["profile", str(model), "-p", TEXT, "--raw", "--expert-profile", str(path), *CPU]) == 0
    return path


@pytest.fixture
def profile(command):
    def run(*words, status=0):
        captured = command("profile", *words, *CPU, status=status)
        return json.loads(captured.out) if "--json" in words else captured

    return run


def test_our_policys_figure_is_what_the_engine_gets_token_by_token(profile, model):
    report = profile(model, "-p", TEXT, "--raw", "--sizes", "10,50%", "--json")
    assert [size["slots"] for size in report["sizes"]] == [10, 16, 32]
    for size in report["sizes"][:2]:
        with strata.load(model, "cpu", size["slots"]) as loaded:
            ids, context = loaded.tokenize(TEXT), engine_of(loaded).emptied()
            for token in ids:
                context.decode([token])
            assert size["policy"] == pytest.approx(loaded.stats.hit_rate)
        assert (report["tokens"], size["bytes"]) == (len(ids), size["slots"] * 3 * 256 * 272)


def test_every_way_of_giving_the_text_agrees(profile, model, saved, tmp_path, monkeypatch):
    expected = profile(saved, "--json")
    (tmp_path / "text").write_text(TEXT, "utf-16")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    with strata.load(model, "cpu") as loaded:
        ids = ",".join(map(str, loaded.tokenize(TEXT)))
    for source in ("-f", tmp_path / "text"), (), ("--ids", ids, "--expert-cache", 5):
        report = profile(model, *source, "--raw", "--json")
        untimed = [size | {"tokens_per_second": None} for size in report["sizes"]]
        assert report | {"sizes": untimed, "timings": None} == expected
    assert profile(model, "-p", TEXT, "--json")["tokens"] > expected["tokens"]  # by the chat template's


def test_speeds_are_estimated_from_two_timings(profile, model, monkeypatch):
    def time_batches(watch, batches, usual=Stopwatch.time_batches):
        before = watch._model.stats
        usual(watch, batches)
        return 0.01 * len(batches) + 0.002 * (watch._model.stats - before).misses

    monkeypatch.setattr(Stopwatch, "time_batches", time_batches)
    *partial, whole = profile(model, "-p", TEXT, "--raw", "--json")["sizes"]
    expected = [1 / (0.01 + 0.002 * 8 * (1 - size["policy"])) for size in partial]  # a token uses 8 experts
    assert [size["tokens_per_second"] for size in (*partial, whole)] == pytest.approx([*expected, 100])
    assert re.search(r"about tok/s\n(.*\n)+.* 100% .* 100\n", profile(model, "-p", TEXT, "--raw").out)
    assert SpeedEstimate("", Timing(4, 8, 0.02), Timing(6, 7, 0.01)).tokens_per_second(0) is None


def test_a_cap_on_the_tokens_is_told(profile, model, saved, tmp_path):
    whole = saved_profile(str(saved)).recent
    told = profile(model, "-p", TEXT, "--raw", "-n", 11, "--expert-profile", tmp_path / "part").err
    assert f"the first 11 of the text's {whole.shape[1]} tokens" in told
    assert saved_profile(str(tmp_path / "part")).recent.tolist() == whole[:, :11].tolist()
    assert f"the last 11 of {whole.shape[1]} tokens" in profile(saved, "-n", 11).out


def test_the_table_and_the_charts_show_what_the_json_holds(profile, saved, tmp_path):
    report = profile(saved, "--sizes", "1 MiB,12", "--svg", tmp_path / "chart.svg", "--json")
    shown = profile(saved, "--sizes", "1 MiB,12", "--svg", tmp_path / "chart.svg").out
    assert [size["slots"] for size in report["sizes"]] == [5, 12, 32]
    for size in report["sizes"]:
        assert re.search(rf" {size['slots']} +\d+% +{size['lru']:.1%} +{size['policy']:.1%} +{size['best']:.1%}", shown)
    assert len(re.findall(r"(?m)iB [|L#.]+$", shown)) == 3
    assert f"--expert-cache {report['suggested']['slots']} " in shown and report["suggested"]["rule"] in shown
    assert len(ElementTree.parse(tmp_path / "chart.svg").findall("{*}polyline")) == 3


def test_mistakes_are_refused_before_the_model_loads(profile, model, saved, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    (theirs := tmp_path / "theirs").write_bytes(b"STRP")
    for words, cause in (
        ((model, "-p", "a", "--expert-profile", theirs), "--warm-from"),
        ((model, "-p", "a", "--svg", theirs), "would overwrite"),
        ((model, "-p", "a", "--sizes", "3"), "one token needs 4"),
        ((model, "-p", "a", "--sizes", "auto"), "--sizes"),
        ((model, "-p", ""), "empty"),
        ((model, "--ids", "320"), "out of range"),
        ((saved, "-p", "a"), "--prompt needs a model"),
        ((tmp_path / "mistyped",), "is not a saved profile"),
        ((theirs,), "only ranks experts"),
    ):
        captured = profile(*words, status=2)
        assert cause in captured.err and captured.err.count("\n") == 1 and not captured.out
    assert theirs.read_bytes() == b"STRP"
