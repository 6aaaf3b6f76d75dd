"""STRATA_LOGPOS, and `strata perplexity --compare`."""

import json
import math
import os
import re

import numpy as np
import pytest

import strata_core as strata
from strata_core.engine.scores import Score, read_scores
from strata_core.runtime.backend import Backend
from support.reference_model import reference_logits, softmax
from support.tiny_models import write_model

IDS = np.random.default_rng(0).integers(ord("A"), ord("Z"), 48).tolist()  # a capital's id is its byte
ROWS = ["0\t5\t-1.000000000\t5\t-1.000000000\t1", "1\t6\t-2.000000000\t7\t-0.5\t0", "2\t8\t-3.0\t9\t-0.25\t0"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "tiny.gguf", types={"": "F32"})


@pytest.fixture
def perplexity(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_bytes(bytes(IDS))
    (tmp_path / "a").write_text("\n".join(ROWS))

    def run(*words, status=0):
        return command("perplexity", "--backend", "cpu", *words, status=status)[bool(status)]

    return run


def assert_rows(lines, path, ids, first, offset=0):
    expected = np.log(softmax(reference_logits(path, ids)))
    for row, line in zip(range(first, len(ids) - 1), lines, strict=True):
        assert re.fullmatch(r"\d+(\t\d+\t-\d+\.\d{9}){2}\t[01]", line)
        target, best = ids[row + 1], expected[row].argmax()
        wanted = [offset + row, target, expected[row, target], best, expected[row, best], target == best]
        assert list(map(float, line.split("\t"))) == pytest.approx(list(map(float, wanted)), abs=0.02)


def test_a_line_is_as_strata_writes_it(tmp_path):
    score, line = Score(7, 30, -1.5, 12, -0.25), "7\t30\t-1.500000000\t12\t-0.250000000\t0\n"
    (tmp_path / "log").write_text(line)
    assert (score.line(), read_scores(str(tmp_path / "log"))) == (line, {1: score})


def test_logits_append_each_position_with_a_next_token(path, tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_LOGPOS", str(tmp_path / "log"))
    with strata.load(path, "cpu", max_context=32) as model:
        ids = [*IDS[:12], int(model.logits(IDS[:12])[-1].argmax())]
        for unscored in ([], [1]):
            model.logits(unscored)
        list(model.generate(ids, 2))
        model.logits(ids)
    lines = (tmp_path / "log").read_text().splitlines()
    assert_rows(lines[11:], path, ids, 0)
    assert lines[:11] == lines[11:22] and lines[-1].endswith("\t1")


def test_perplexity_logs_what_it_scores(perplexity, path, tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_LOGPOS", "log")
    measured = json.loads(perplexity(path, "-f", "text", "--chunk", 24, "--json"))
    lines = (tmp_path / "log").read_text().splitlines()
    assert_rows(lines[:11], path, IDS[:24], 12)
    assert_rows(lines[11:], path, IDS[24:], 12, 24)
    compared = json.loads(perplexity("--compare", "log", "log", "--json"))
    assert compared["files"][0]["perplexity"] == pytest.approx(measured["perplexity"], rel=1e-8)
    assert (compared["positions"], compared["differing"]) == (measured["tokens"], 0)


@pytest.mark.parametrize("name", ["absent/log", ".", "pipe"])
def test_a_log_that_cannot_be_written_is_refused_before_the_load(perplexity, path, monkeypatch, name):
    os.mkfifo("pipe")
    monkeypatch.setenv("STRATA_LOGPOS", name)
    monkeypatch.setattr(Backend, "prepare", lambda *_: pytest.fail("the load began"))
    assert f"cannot write {name!r}, which STRATA_LOGPOS names" in perplexity(path, "-f", "text", status=2)
    with pytest.raises(strata.StrataError, match="STRATA_LOGPOS"):
        strata.load(path, "cpu")


def test_compare_reads_files_from_elsewhere_and_counts_both_kinds_of_difference(perplexity, tmp_path):
    rows = ["0\t5\t-1\t5\t-0.9\t1\tmore\t7", "", ROWS[1].replace("7", "4"), " ", ROWS[2].replace("-3.0", "-6e0"), ""]
    (tmp_path / "b").write_text("\r\n".join(rows), "utf-8-sig")
    files = [{"path": name, "perplexity": pytest.approx(math.exp(loss))} for name, loss in (("a", 2), ("b", 3))]
    assert json.loads(perplexity("--compare", "a", "b", "--json")) == {"files": files, "positions": 3, "differing": 2}
    assert re.match(r"a +perplexity 7.3891\nb +perplexity 20.0855\n2 of 3 ", perplexity("--compare", "a", "b"))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (["", ROWS[0], ROWS[2]], "line 2 of 'a' has 6, and line 3 of 'b' has 8"),
        (ROWS[:2], "'a' has 3, and 'b' has 2"),
        ([""], "'b' holds no positions"),
        ([ROWS[0], "", ROWS[1][:-2]], "line 3 of 'b' is bad"),
        *(([ROWS[2].replace("-3.0", bad)], "line 1 of 'b' is bad") for bad in ("nan", "-1e999", "3", "", "1.2.3")),
    ],
)
def test_compare_names_what_it_refuses(perplexity, tmp_path, rows, cause):
    (tmp_path / "b").write_text("\n".join(rows))
    assert cause in perplexity("--compare", "a", "b", status=2)


@pytest.mark.parametrize("words", [(), ("m.gguf",), ("-f", "text"), ("m.gguf", "--compare", "a", "a")])
def test_either_a_model_and_a_text_or_two_files(perplexity, words):
    assert "--compare" in perplexity(*words, status=2)
