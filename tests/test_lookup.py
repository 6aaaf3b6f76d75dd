"""Guessing tokens from earlier text."""

import pytest

import strata_core as strata
from strata_core.cli.main import main
from strata_core.engine.drafters import LookupDrafter
from support.tiny_models import write_model


@pytest.mark.parametrize(
    ("history", "most", "guessed"),
    [
        ([], 7, []),
        ([1, 2, 3, 4, 2, 3], 7, []),
        ([1, 2, 3, 4, 5, 6, 9, 1, 2, 3], 7, [4, 5]),
        ([1, 2, 3, 4, 1, 2, 3, 5, 6, 1, 2, 3], 7, [5, 6]),
        ([*range(30), *range(12)], 7, list(range(12, 19))),
        ([*range(30), *range(12)], 2, [12, 13]),
        ([*range(30), *range(12)], 0, []),
    ],
)
def test_a_draft_follows_the_latest_match_and_grows_with_it(history, most, guessed):
    assert LookupDrafter(history).draft(most) == guessed
    lookup = LookupDrafter(growing := [])
    for token in history:
        lookup.draft(most)
        growing.append(token)
    assert lookup.draft(most) == guessed


def test_the_command_says_the_same_with_it_up_to_the_contexts_end(tmp_path, capsys):
    path = write_model(tmp_path / "m.gguf", hidden=64, expert_width=32)
    words = [
        "run",
        str(path),
        "--backend",
        "cpu",
        "--ids",
        "5,6,7",
        "--temperature",
        "0",
        "-n",
        "198",
        "--max-context",
        "200",
    ]
    assert main(words) == 0
    plain = capsys.readouterr()
    assert main([*words, "--draft", "lookup"]) == 0
    drafted = capsys.readouterr()
    assert drafted.out == plain.out and "draft tokens accepted" in drafted.err and "draft" not in plain.err
    with pytest.raises(strata.StrataError, match="draft must be one of off, lookup, mtp"):
        strata.load(path, draft="other")
    with pytest.raises(strata.StrataError, match=r"draft mtp is for .*qwen4exp models"):
        strata.load(path, draft="mtp")
