"""Whatever a model file, a table or a size holds, it gives a result or one line, and stays text."""

import json
import random
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

import strata_core as strata
from strata_core.cli.main import main
from strata_core.engine.request import parse_request
from strata_core.models.architectures import read_network
from strata_core.settings.tables import format_table, read_table
from strata_core.text.tokenizer import Tokenizer
from strata_core.util.errors import InputError, ModelFileError
from strata_core.weights.gguf_file import ModelFile
from support.oracles import converted_models
from support.tiny_models import vocabulary, write_model

SMALL = {"layers": 1, "hidden": 64, "expert_width": 32, "experts": 4, "top_k": 2}
MARKED = "\x1b]0;x\x07\x9b\r\n0 0 9\n\u202e</text>$(MARK)`MARK`%s{0}"
NUMBERS = 0, -1, 3, 1 << 31, (1 << 64) - 1, np.nan, np.inf, 1e300, 1e-320
WRONG = None, MARKED, True, *NUMBERS, [MARKED], np.zeros(0, np.int32), np.array([-1, 2]), np.full(4, np.nan)


class Watched(dict):
    """Notes each key that is looked for, even one that is absent."""

    def __init__(self, given):
        super().__init__(given)
        self.asked = set()

    def __contains__(self, key):
        self.asked.add(key)
        return super().__contains__(key)

    def get(self, key, default=None):
        return self[key] if key in self else default  # noqa: SIM401


def try_every_key(path, read):
    file = ModelFile(path)
    file.metadata = sound = Watched(file.metadata)
    read(file)
    refused = set()
    for key in sorted(sound.asked):
        for value in WRONG:
            file.metadata = {name: kept for name, kept in (sound | {key: value}).items() if kept is not None}
            try:
                read(file)
            except ModelFileError as error:
                assert str(error).isprintable(), (key, value)
                refused.add(key)
    return sound.asked - refused


@pytest.mark.filterwarnings("error")
def test_any_value_of_any_key_is_taken_or_refused_in_one_line(tmp_path):
    path = write_model(tmp_path / "m.gguf", "granitemoe", **SMALL)
    assert not try_every_key(path, lambda file: (read_network(file), Tokenizer(file.metadata).encode("Hi")))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["gpt-oss", "qwen35moe", "qwen4exp"])
def test_so_it_is_in_the_other_architectures(tmp_path_factory, name):
    never_refused = try_every_key(converted_models(tmp_path_factory) / f"{name}-F32.gguf", read_network)
    assert never_refused <= {"gpt-oss.rope.scaling.yarn_truncate"}


@pytest.mark.parametrize(("key", "value"), [("embedding_scale", 1e300), ("logit_scale", 1e-320)])
def test_a_number_that_no_float32_holds_is_refused(tmp_path, key, value):
    path = write_model(tmp_path / "m.gguf", "granitemoe", metadata={"{arch}." + key: np.float64(value)}, **SMALL)
    with pytest.raises(ModelFileError, match=f"{key}', which must be .* float32"):
        strata.load(path, "cpu")


def test_a_files_names_and_tokens_stay_text(tmp_path, capsys, monkeypatch):
    tokens, _ = vocabulary(320)
    metadata = {
        "general.name": MARKED,
        MARKED: MARKED,
        "tokenizer.ggml.tokens": [token + MARKED for token in tokens[:-2]] + ["a", "aa"],
        "tokenizer.ggml.token_type": [4] * 318 + [1, 1],
        "tokenizer.ggml.merges": ["a a"],
        "tokenizer.ggml.eos_token_id": None,
    }
    name = MARKED.replace("/", "")
    model = write_model(tmp_path / f"{name}.gguf", metadata=metadata, shards=2, **SMALL)
    odd = write_model(tmp_path / "odd.gguf", extra_tensors={MARKED: np.ones(1, np.float32)}, **SMALL)
    saved, chart, hotlist = (tmp_path / file for file in ("saved", "chart.svg", "hotlist"))
    monkeypatch.setenv("STRATA_EXPERT_HOTLIST", str(hotlist))
    started, popen = [], subprocess.Popen.__init__
    monkeypatch.setattr(
        subprocess.Popen, "__init__", lambda *a, **k: started.append(repr((a[1:], k))) or popen(*a, **k)
    )

    cpu = "--backend", "cpu"
    for status, *words in (
        (0, "run", model, *cpu, "-p", "a", "-n", 3),
        (0, "profile", model, *cpu, "--ids", "1,2,3", "--expert-profile", saved),
        (0, "profile", saved, "--svg", chart),
        (0, "profile", saved, "--json"),
        (0, "inspect", model, "--vram", "8GiB"),
        (0, "inspect", odd, "--tensors"),
        (0, "inspect", odd, "--tensors", "--json"),
        (1, "run", odd, *cpu, "-p", "a"),
        (2, "run", write_model(tmp_path / "other.gguf", **SMALL | {"experts": 5}), "-p", "a", "--warm-from", saved),
    ):
        assert main(list(map(str, words))) == status
        out, err = capsys.readouterr()
        assert "MARK" in out + err and (out + err).replace("\n", "").isprintable()
        if "--json" in words:
            assert "\\u001b" in json.dumps(json.loads(out))
    assert started and not any("MARK" in call for call in started)
    assert any("$(MARK)" in text.text for text in ElementTree.parse(chart).findall("{*}text"))
    assert len([line for line in hotlist.read_text().splitlines() if not line.startswith("#")]) == SMALL["experts"]


def damaged(text, rng):
    pieces = *"\"'[]{}=.,#%:\n\r \x1b-09٣²", "\\u001b", "9" * 30, "nan", "1e999", "true", "1979-05-27", "[]", ""
    at = rng.randrange(len(text))
    return text[:at] + rng.choice(pieces) + text[at + rng.choice((0, 1, 5)) :]


def test_a_damaged_table_is_refused_or_survives_being_written_again(tmp_path):
    rng, path, refusals = random.Random(0), tmp_path / "t.toml", 0
    for _ in range(400):
        path.write_text(damaged('version = 1\nvendor = "a"\n[RING_MIB]\nvalue = 16\nevidence = "measured"\n', rng))
        try:
            table = read_table(path, "")
        except InputError as error:
            refusals += 1
            assert str(error).isprintable()
        else:
            path.write_text(format_table(table))
            assert read_table(path, "").rows == table.rows
    assert 0 < refusals < 400


def test_a_damaged_size_is_refused_or_in_range():
    rng, units = random.Random(0), set()
    for _ in range(2000):
        try:
            budget = parse_request(damaged(rng.choice(("4GiB", "25%", "600", "1.5 mb")), rng)).expert_cache
        except InputError as error:
            assert str(error).isprintable()
        else:
            units.add(budget.unit)
            assert 0 <= budget.amount <= (1 if budget.unit == "share" else 1 << 100)
    assert units == {"slots", "bytes", "share"}
