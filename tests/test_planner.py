"""The memory plan, in dry runs for other machines and on the CPU."""

import json
import logging
import re

import numpy as np
import pytest

import strata_core as strata
from strata_core.api.model import engine_of
from strata_core.cli.main import main
from strata_core.engine.request import parse_request
from strata_core.runtime import host_memory
from strata_core.util.errors import InputError
from strata_core.util.sizes import MIB
from support.tiny_models import write_dense_model, write_experts, write_model

EXPERTS, EXPERT_BYTES = 4 * 64, 3 * 256 * 272  # 51 MiB in all


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "m.gguf", layers=4, experts=64)


@pytest.fixture
def plan(model, capsys, settings):
    def inspect(*words, path=model, status=0):
        assert main(["inspect", str(path), "--json", "--max-context", "2048", *words]) == status
        captured = capsys.readouterr()
        return captured.err if status else json.loads(captured.out)["plan"]

    settings(VRAM_HEADROOM_MIB=4)
    return inspect


@pytest.mark.parametrize("vram", [16, 24, 40, 64])
def test_auto_takes_all_but_the_headroom(plan, vram):
    made = plan("--vram", f"{vram}MiB")
    left = (vram - 4) * MIB - sum(made["device_bytes"].values())
    assert -made["device_bytes"]["cache records"] <= left < EXPERT_BYTES  # those come out of the headroom
    assert made["cache_bytes"] == made["device_bytes"]["expert cache"] == made["cache_slots"] * EXPERT_BYTES
    assert made["prompt_headroom_bytes"] == made["device_bytes"]["work space"]


def test_an_automatic_chunk_yields_to_the_cache_and_a_named_one_only_to_a_lack_of_room(plan):
    assert plan("--vram", "1GiB")["prompt_chunk"] == 2048
    assert plan("--vram", "1GiB", "--prefill", "auto:700")["prompt_chunk"] == 700
    automatic, named = (plan("--vram", "64MiB", "--prefill", chunk) for chunk in ("auto:1024", "1024"))
    assert automatic["prompt_chunk"] < named["prompt_chunk"] == 1024
    assert automatic["cache_slots"] > named["cache_slots"]
    assert plan("--vram", "24MiB", "--prefill", "1024")["prompt_chunk"] < 1024


def test_a_named_size_is_kept_while_the_chunk_shrinks_and_then_refused(plan):
    plans = [plan("--vram", f"{vram}MiB", "--expert-cache", "100") for vram in (200, 50, 32)]
    assert [made["cache_slots"] for made in plans] == [100] * 3
    assert plans[0]["prompt_chunk"] > plans[1]["prompt_chunk"] > plans[2]["prompt_chunk"]
    assert "an expert cache of 19.92 MiB does not fit" in plan("--vram", "24MiB", "--expert-cache", "100", status=1)


def test_a_long_limit_costs_an_automatic_cache_next_to_nothing(plan):
    short, long = (plan("--vram", "56MiB", "--max-context", tokens) for tokens in ("2048", "16384"))
    assert long["max_context"] == 16384 and long["kv_cache_bytes"] == 32 * MIB
    assert long["cache_slots"] >= short["cache_slots"] - 1
    assert re.search(r"32\.00 MiB, (all|31\.\d+ MiB) of it in the expert cache's coldest slots", long["summary"][1])
    assert "no room for 64.00 MiB of keys and values for 32,768" in plan(
        "--vram", "56MiB", "--max-context", "32768", status=1
    )


@pytest.mark.parametrize("cache", ["auto", "8", "100"])
def test_an_automatic_context_is_the_models_own_as_far_as_memory_allows(plan, cache):
    plans = [
        plan("--vram", f"{vram}MiB", "--expert-cache", cache, "--max-context", "auto") for vram in (30, 40, 64, 1024)
    ]
    lengths = [made["max_context"] for made in plans]
    assert lengths == sorted(lengths) and 256 <= lengths[0] < lengths[2] < lengths[3] == 32768
    assert ["as far as memory allows" in made["summary"][1] for made in plans] == [True, True, True, False]
    assert not any("-" in line for made in plans for line in made["summary"])
    if cache != "auto":
        assert {made["cache_slots"] for made in plans} == {int(cache)}
        for made, vram in zip(plans, (30, 40, 64, 1024), strict=True):
            others = sum(size for purpose, size in made["device_bytes"].items() if "keys and" not in purpose)
            assert others + made["kv_cache_bytes"] <= vram * MIB


def test_an_automatic_context_leaves_a_processor_the_files_pages(plan):
    made = plan("--ram", "128MiB", "--max-context", "auto")
    assert not made["cache_slots"] and 8192 <= made["max_context"] < 32768
    assert made["kv_cache_bytes"] + made["prompt_headroom_bytes"] + EXPERTS * EXPERT_BYTES < 128 * MIB


def test_a_small_cache_gets_a_hint_and_nothing_more(plan):
    for slots, is_hinted in (63, True), (64, False):
        made = plan("--vram", "1GiB", "--ssd-streaming-cache-experts", str(slots))
        assert made["cache_slots"] == slots
        assert ("hint: a cache of under 64 experts" in made["summary"][-1]) == is_hinted


def test_the_disk_is_chosen_when_the_experts_do_not_fit_in_ram(plan):
    assert not plan("--vram", "40MiB", "--ram", "60MiB")["ssd_streaming"]
    small = plan("--vram", "40MiB", "--ram", "50MiB")
    assert (
        small["ssd_streaming"] and 30 * MIB < small["host_cache_bytes"] < sum(small["pinned_bytes"].values()) < 45 * MIB
    )
    assert not plan("--vram", "40MiB", "--ram", "50MiB", "--no-ssd-streaming")["ssd_streaming"]
    assert plan("--vram", "40MiB", "--ram", "1GiB", "--host-cache", "30")["host_cache_bytes"] == 30 * EXPERT_BYTES
    assert "a host cache of 51.00 MiB does not" in plan(
        "--vram", "40MiB", "--ram", "50MiB", "--host-cache", "1GiB", status=1
    )


@pytest.mark.parametrize("machine", [("--vram", "1GiB"), (), ("--arch", "gfx1151")], ids=str)
def test_the_host_does_not_hold_second_copies(plan, machine):
    made = plan(*machine, "--ram", "50MiB")
    assert made["host_cache_bytes"] == 16 * EXPERT_BYTES < made["cache_bytes"]
    if "--vram" not in machine:
        assert sum(made["device_bytes"].values()) + sum(made["pinned_bytes"].values()) <= 50 * MIB
        assert plan(*machine, "--ram", "1GiB")["cache_bytes"] == 0


def test_a_named_cache_leaves_the_driver_its_share_at_any_chunk(plan, settings):
    tight = plan("--vram", "32MiB", "--expert-cache", "100", "--prefill", "8")
    settings(VRAM_HEADROOM_MIB=4 * (33 - sum(tight["device_bytes"].values()) // MIB))
    assert "does not fit" in plan("--vram", "32MiB", "--expert-cache", "100", "--prefill", "8", status=1)


@pytest.mark.parametrize("machine", [(), ("--arch", "gfx1151")], ids=str)
def test_keys_and_values_count_against_ram_that_is_shared(plan, machine):
    assert not plan(*machine, "--ram", "80MiB")["ssd_streaming"]
    long = plan(*machine, "--ram", "80MiB", "--max-context", "16384")
    assert long["ssd_streaming"] and sum(long["device_bytes"].values()) + sum(long["pinned_bytes"].values()) < 80 * MIB


def test_a_dense_model_beyond_the_ram_is_read_in_place_and_not_copied_from_the_disk(plan, tmp_path):
    path = write_dense_model(tmp_path / "dense.gguf", width=8192)  # 24 MiB
    assert plan("--ram", "16MiB", path=path)["device_bytes"]["dense weights"] < MIB


def test_a_forecast_is_what_loading_then_does_within_a_containers_limit(plan, model, tmp_path, monkeypatch, caplog):
    (tmp_path / "memory.max").write_text(f"{41 * MIB}\n")
    (tmp_path / "memory.stat").write_text(f"anon {MIB}\n")
    forecast, ids = plan("--ram", "40MiB"), list(range(300))
    with strata.load(model, "cpu") as loaded:
        expected = loaded.logits(ids)
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path)
    with caplog.at_level(logging.INFO), strata.load(model, "cpu", max_context=2048) as loaded:
        assert engine_of(loaded).runner.plan.lines() == forecast["summary"]
        assert engine_of(loaded).backend.memory.taken() == forecast["device_bytes"]
        assert np.array_equal(loaded.logits(ids), expected)
    assert forecast["ssd_streaming"] and all(line in caplog.text for line in forecast["summary"])


def test_a_file_that_only_open_experts_takes_is_planned_for_that(plan, tmp_path):
    assert plan("--vram", "1GiB", path=write_experts(tmp_path / "e.gguf", "deepseek41"))["for"] == "open_experts"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--vram", "12"], "must be a size such as 12GiB"),
        (["--ram", "50%"], "must be a size such as 12GiB"),
        (["--expert-cache", "100"], "describe one with --vram or --ram"),
        (["--arch", "z80"], "no table knows"),
        (["--vram", "1GiB", "--host-cache", "3"], "the host cache is too small"),
        (["--vram", "1GiB", "--host-cache", "lots"], "the host cache must be"),
        (["--vram", "1GiB", "--host-cache", "9", "--no-ssd-streaming"], "which was turned off"),
    ],
)
def test_what_cannot_be_planned(plan, words, cause):
    assert cause in plan(*words, status=2)


@pytest.mark.parametrize("given", ["", "auto:", "auto:0", "auto5", 7, -1, 1.5, True, None, "9" * 5000])
def test_what_is_no_chunk(given):
    with pytest.raises(InputError, match="prefill must be"):
        parse_request(prefill=given)


@pytest.mark.parametrize("given", ["no", 2, [True], np.array([1, 2])], ids=repr)
def test_what_is_no_choice_of_streaming(given):
    with pytest.raises(InputError, match="ssd_streaming must be"):
        parse_request(ssd_streaming=given)


def test_a_long_prompt_runs_in_the_work_space_of_one_chunk(tmp_path):
    path = write_model(
        tmp_path / "m.gguf", layers=1, hidden=32, expert_width=32, heads=1, kv_heads=1, head_dim=8, types={"": "F16"}
    )
    with strata.load(path, "cpu", 8, 32768, prefill=2048) as model:
        taken = engine_of(model).backend.memory.taken()
        assert np.isfinite(engine_of(model).sequence.prefill([token % 256 for token in range(32768)])).all()
        assert list(engine_of(model).backend.memory.taken() - taken) == ["further keys and values"]
    with strata.load(path, "cpu", 8, 2048, prefill=2048) as model:
        assert engine_of(model).backend.memory.taken()["work space"] == taken["work space"]
