"""What the standard workloads feed a model, and their arithmetic, on a stand-in with a clock of its own."""

from types import SimpleNamespace

import numpy as np
import pytest

from strata_core.cache.stats import CacheStats
from strata_core.cli import workloads


class TraceModel:
    """Model and context in one. Token t is followed by t + step, a window takes 10 ms, and a prompt only misses."""

    def __init__(self, monkeypatch, vocabulary=10_000, step=1):
        self.network, self._step = SimpleNamespace(vocabulary=vocabulary), step
        self.calls, self.now, self.stats = [], 0.0, CacheStats()
        self._prompt_seconds = iter([7.0, *[9.0, 0.2, 0.5, 0.1, 0.8] * 3])
        monkeypatch.setattr(workloads, "perf_counter", lambda: self.now)

    def emptied(self):
        self.length = 0
        return self

    def require_room(self, tokens):
        self.room = tokens

    def _feed(self, kind, ids, seconds):
        assert ids == [token % self.network.vocabulary for token in range(ids[0], ids[0] + len(ids))]
        self.calls.append((kind, self.length, ids[0], len(ids)))
        self.length, self.now = self.length + len(ids), self.now + seconds
        self.stats = CacheStats(self.stats.hits + (kind == "window"), self.stats.misses + (kind == "prompt"))
        return np.eye(1, self.network.vocabulary, (ids[-1] + self._step) % self.network.vocabulary)

    def window(self, ids):
        return self._feed("window", ids, 0.01)

    def prompt(self, ids):
        return self._feed("prompt", ids, next(self._prompt_seconds))


def test_the_standard_order_ids_and_medians(monkeypatch):
    model = TraceModel(monkeypatch)
    report = workloads.run_workloads(model)
    assert model.calls == [
        ("prompt", 0, 0, 512),
        *(("window", token, token, 1) for token in range(512, 1536)),
        *(("window", token, token, 4) for token in range(1536, 2048, 4)),
        *(("prompt", 0, first, 158) for first in (2048, 2448, 2848, 3248, 3648)),
        *(("prompt", 0, first, 452) for first in (2048, 2446, 2844, 3242, 3640)),
        *[("prompt", 0, 4096, 4096)] * 5,
    ]
    assert report["on_trace"] is True and model.room == 4096
    assert {name: tuple(result.values()) for name, result in report["workloads"].items()} == {
        "decode": (pytest.approx(100), "tok/s", 1),
        "window4": (pytest.approx(400), "tok/s", 1),
        "prompt158": (pytest.approx(500), "ms", 0),
        "prompt452": (pytest.approx(500), "ms", 0),
        "prompt4096": (pytest.approx(8192), "tok/s", 0),
    }


@pytest.mark.parametrize(("step", "on_trace"), [(1, True), (2, False)])
def test_ids_wrap_round_a_small_vocabulary(monkeypatch, step, on_trace):
    model = TraceModel(monkeypatch, vocabulary=100, step=step)
    assert workloads.run_workloads(model, ["decode", "window4"], 9)["on_trace"] is on_trace
    assert model.length == model.room


def test_windows_alone_start_where_decoding_would_have_ended(monkeypatch):
    model = TraceModel(monkeypatch)
    assert workloads.run_workloads(model, ["window4"], 8)["on_trace"] is None
    assert model.calls == [("prompt", 0, 0, 520), ("window", 520, 520, 4)]
