"""A refusal is one short line, whatever the value that it quotes."""

from fractions import Fraction

import numpy as np
import pytest

import strata_core as strata
from strata_core.util.errors import InputError, quoted
from support.tiny_models import write_model

AWKWARD = -(10**5000), [10**5000], Fraction(-(10**5000), 3), np.eye(30), b"\x1b\n" * 5000
LOADING = ["path", "expert_cache", "prefill", "ssd_streaming", "host_cache", "warm_from", "expert_profile", "kv"]
LOADING += ["backend", "device", "max_context", "draft"]
GENERATING = ["prompt", "temperature", "top_k", "top_p", "min_p", "repeat_penalty", "seed", "max_tokens", "chat"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "tiny.gguf", layers=1)


def refuses_each(function, name, **others):
    for value in AWKWARD:
        with pytest.raises(InputError) as caught:
            function(**others | {name: value})
        assert str(caught.value).isprintable() and len(str(caught.value)) < 250


def test_quoted():
    assert [quoted(value) for value in ("a  b\n", 7, np.eye(2, dtype=int))] == [
        "'a  b\\n'",
        "7",
        "array([[1, 0], [0, 1]])",
    ]
    assert quoted("x" * 999) == "'" + "x" * 76 + "..."
    assert quoted(10**5000) == "a value of type int that is too large to show"


@pytest.mark.parametrize("name", LOADING)
def test_an_argument_of_load(path, name):
    refuses_each(strata.load, name, path=path, backend="cpu")


def test_the_arguments_of_generate(path):
    with strata.load(path, "cpu", max_context=8) as model:
        for name in GENERATING:
            refuses_each(model.generate, name, prompt="a")
