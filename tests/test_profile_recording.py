"""Recording a run's routing, and the files that it may and may not write."""

import gc
import os
import subprocess
import sys
import tracemalloc
import weakref
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from strata_core.experts.profiles import recording as recording_module
from strata_core.experts.profiles.ranking import saved_profile
from strata_core.experts.profiles.recording import HOTLIST_VARIABLES, KEPT_TOKENS, Recording, requested_recording
from strata_core.util.errors import InputError
from strata_core.weights.experts import find_experts
from strata_core.weights.gguf_file import ModelFile
from support.tiny_models import write_experts


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for variable in HOTLIST_VARIABLES:
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "experts.gguf"
    return write_experts(path, layers=3, hidden=32, expert_width=32, experts=4, top_k=2)


@pytest.fixture(scope="module")
def experts(model):
    """Its first layer is dense."""
    with ModelFile(model) as file:
        found = find_experts(file)
    return replace(found, layers={number: found.layers[number] for number in (1, 2)})


def add(recording, layer, ids, weights=0.5, is_prefill=False):
    ids = np.array(ids, np.int32)
    recording.add(layer, ids, np.broadcast_to(np.float32(weights), ids.shape), is_prefill)
    return recording


def test_a_saved_profile_has_every_token_however_they_were_grouped(experts, tmp_path):
    rng = np.random.default_rng(0)
    ids, weights = rng.integers(-1, 4, (2, 700, 2), np.int32), rng.random((2, 700, 2), np.float32)
    recording = Recording(experts, "tiny", tmp_path / "run")
    for first, last in [(0, 300), (300, 300), (300, 304), *((token, token + 1) for token in range(304, 700))]:
        for row, layer in enumerate(experts.layers):
            lent = ids[row, first:last].copy(), weights[row, first:last].copy()
            recording.add(layer, *lent, is_prefill=first == 0)
            lent[0][:] = lent[1][:] = 3  # the engine reuses its buffers
    recording.close()

    saved = saved_profile(str(tmp_path / "run"))
    assert (saved.model, saved.top_k, saved.layers.tolist()) == ("tiny", 2, [1, 2])
    assert (saved.tokens.tolist(), saved.prompt_tokens.tolist()) == ([700, 700], [300, 300])
    assert saved.expert_bytes.tolist() == [3 * 32 * 34] * 2
    assert np.array_equal(saved.recent, ids)
    for row, expert in np.ndindex(2, 4):
        assert saved.hits[row, expert] == Counter(ids[row].ravel().tolist())[expert]
        assert saved.weights[row, expert] == pytest.approx(weights[row][ids[row] == expert].sum(dtype=float))


def test_layers_may_differ_in_tokens_and_choices(experts):
    recording = Recording(experts, "tiny")
    for layer, ids in (1, [[0]]), (1, [[1, 2, 3]]), (2, [[3, 0]]), (1, [[2, 1]]):
        add(recording, layer, ids, weights=np.nan)
    profile = recording.profile()
    assert profile.recent.tolist() == [[[0, -1, -1], [1, 2, 3], [2, 1, -1]], [[-1] * 3, [-1] * 3, [3, 0, -1]]]
    assert not profile.weights.any()


def test_a_long_run_keeps_all_counts_and_only_the_last_tokens(experts):
    ids, recording = np.random.default_rng(0).integers(0, 4, (1000, 2)), Recording(experts, "tiny")
    tracemalloc.start()
    for _ in range(500):
        add(recording, 1, ids)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    profile = recording.profile()
    assert peak < 500_000  # all the ids would take 2,000,000 bytes
    assert profile.hits.sum() == 1_000_000
    assert np.array_equal(profile.recent[0], np.tile(ids, (10, 1))[-KEPT_TOKENS:])


def test_many_choices_shorten_what_is_kept(experts, monkeypatch):
    monkeypatch.setattr(recording_module, "MAX_IDS", 24)
    recording = add(add(Recording(experts, "tiny"), 1, [[1]] * 20), 2, [[0, 1, 2, 3]] * 20)
    assert recording.profile().recent.tolist() == [[[1, -1, -1, -1]] * 3, [[0, 1, 2, 3]] * 3]


@pytest.mark.parametrize("variable", HOTLIST_VARIABLES)
def test_the_hotlist_is_as_ds4_writes_it(experts, tmp_path, monkeypatch, variable):
    assert requested_recording(experts, "tiny", None) is None
    monkeypatch.setenv("STRATA_EXPERT_HOTLIST", "")
    monkeypatch.setenv("DS4_EXPERT_HOTLIST", str(tmp_path / "overruled"))
    monkeypatch.setenv(variable, str(tmp_path / "hot"))
    recording = requested_recording(experts, "two\n1 1 9 lines", None)
    add(recording, 1, [[3, 0], [3, 1]], [[0.5, 0.25], [0.75, 0.5]])
    add(recording, 2, [[2, -1], [0, 2]], [[1, 9], [0.25, 0.5]]).close()
    assert [path.name for path in tmp_path.iterdir()] == ["hot"]
    assert (tmp_path / "hot").read_text() == (
        "# ds4 expert hotlist v1\n# model two 1 1 9 lines\n# layers 3\n# experts 4\n"
        "# layer_records 4\n# selections 7\n# columns: layer expert hits weight\n"
        "2 2 2 1.5\n1 3 2 1.25\n1 1 1 0.5\n1 0 1 0.25\n2 0 1 0.25\n1 2 0 0\n2 1 0 0\n2 3 0 0\n"
    )


@pytest.mark.parametrize(
    ("target", "content"),
    [
        ("profile", b"STRP\1\0\0\0"),
        ("profile", b"# ds4 expert hotlist v1\n"),
        ("profile", b"GGUF"),
        ("hotlist", b"\x89strata profile\n"),
        ("hotlist", b"1 2 3\n"),
        ("hotlist", b"# notes\n"),
    ],
)
def test_a_file_of_another_kind_is_never_overwritten(experts, tmp_path, target, content):
    early = add(Recording(experts, "tiny", **{target: tmp_path / "theirs"}), 1, [[0, 1]])
    (tmp_path / "theirs").write_bytes(content)
    with pytest.raises(InputError, match=r"theirs.*--warm-from"):
        Recording(experts, "tiny", **{target: tmp_path / "theirs"})
    with pytest.raises(InputError, match="theirs"):
        early.close()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


def test_our_own_files_and_empty_ones_are_replaced_through_links(experts, tmp_path, monkeypatch):
    (tmp_path / "run").touch()
    (tmp_path / "link").symlink_to("run")
    (tmp_path / "hot").write_text("\r\n# ds4 expert hotlist v1\r\n", "utf-16")
    for name in ("first", "second"):
        monkeypatch.chdir(tmp_path)
        recording = add(Recording(experts, name, "link", "hot"), 1, [[0, 1]])
        monkeypatch.chdir(tmp_path.parent)
        recording.close()
        assert saved_profile(str(tmp_path / "run")).model == name
        assert f"# model {name}" in (tmp_path / "hot").read_text()
    Recording(experts, "failed to load", tmp_path / "run").close()
    assert saved_profile(str(tmp_path / "run")).model == "second"


def test_a_target_that_cannot_be_written_is_refused_at_once(experts, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe", tmp_path / "absent" / "run", f"{tmp_path}/new/", tmp_path / ("n" * 300)):
        with pytest.raises(InputError, match="cannot write"):
            Recording(experts, "tiny", path)
    for path in ("", "a\0b", 1, b"run"):
        with pytest.raises(InputError):
            Recording(experts, "tiny", path)
    with pytest.raises(InputError, match="both"):
        Recording(experts, "tiny", tmp_path / "run", f"{tmp_path}/./run")
    assert [path.name for path in tmp_path.iterdir()] == ["pipe"]


def test_one_failure_does_not_lose_the_other_file_and_closing_again_does_nothing(experts, tmp_path):
    (tmp_path / "gone").mkdir()
    recording = add(Recording(experts, "tiny", tmp_path / "gone" / "run", tmp_path / "hot"), 1, [[0, 1]])
    (tmp_path / "gone").rmdir()
    with pytest.raises(InputError, match="gone"):
        recording.close()
    (tmp_path / "hot").unlink()
    recording.close()
    assert not list(tmp_path.iterdir())


def test_a_recording_lets_go_of_the_model_and_writes_when_dropped(model, tmp_path):
    with ModelFile(model) as file:
        found = find_experts(file)
    recording, layer = add(Recording(found, "tiny", tmp_path / "run"), 1, [[0, 1]]), weakref.ref(found.layers[0])
    del found
    gc.collect()
    assert layer() is None
    del recording
    assert saved_profile(str(tmp_path / "run")).hits.sum() == 2


def test_the_files_are_written_at_exit_and_a_failure_there_is_one_line(model, tmp_path):
    script = """
import os, sys, numpy as np
from strata_core.experts.profiles.recording import Recording
from strata_core.weights.experts import find_experts
from strata_core.weights.gguf_file import ModelFile
model, profile, folder = sys.argv[1:]
os.mkdir(folder)
recording = Recording(find_experts(ModelFile(model)), "tiny", profile, folder + "/hot")
recording.add(0, np.array([[1, 2]], np.int32), np.ones((1, 2), np.float32), False)
os.rmdir(folder)
"""
    words = [sys.executable, "-c", script, model, tmp_path / "run", tmp_path / "gone"]
    finished = subprocess.run(words, capture_output=True, text=True, check=True)
    assert finished.stderr == f"cannot write '{tmp_path}/gone/hot': No such file or directory\n"
    assert saved_profile(str(tmp_path / "run")).hits[0].tolist() == [0, 1, 1, 0]
