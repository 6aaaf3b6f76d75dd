"""How layers and memory are divided between devices, and between a GPU and RAM, in dry runs."""

import json
from dataclasses import replace

import pytest

import strata_cpu
from strata_core.cli.main import main
from strata_core.engine.division import Offer, divide
from strata_core.engine.request import parse_request
from strata_core.models.architectures import read_network
from strata_core.runtime.registry import parse_devices
from strata_core.util.sizes import MIB
from strata_core.weights.gguf_file import ModelFile
from support.tiny_models import write_model

LAYERS, EXPERTS, EXPERT_BYTES = 12, 32, 3 * 256 * 272  # 6.4 MiB of experts in a layer


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "m.gguf", layers=LAYERS, experts=EXPERTS)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """It has 2.2 MiB of dense weights in a layer, and 24 MiB of KV cache."""
    shapes = {"layers": LAYERS, "experts": 4, "top_k": 1, "heads": 64}
    return write_model(
        tmp_path_factory.mktemp("model") / "m.gguf", **shapes, metadata={"qwen3moe.context_length": 2048}
    )


@pytest.fixture
def plan(path, capsys, settings):
    def inspect(vram, *words, path=path, status=0):
        assert main(["inspect", str(path), "--json", "--vram", vram, "--ram", "1GiB", *words]) == status
        captured = capsys.readouterr()
        return captured.err if status else json.loads(captured.out)["plan"]

    settings(VRAM_HEADROOM_MIB=1, PROMPT_CHUNK=16)
    return inspect


@pytest.mark.parametrize(
    ("sizes", "layers"), [((24, 24, 24), [4, 4, 4]), ((40, 20), [8, 4]), ((12, 900), [1, 11]), ((900, 12), [11, 1])]
)
def test_layers_go_by_free_memory(plan, sizes, layers):
    made = plan(",".join(f"{size}MiB" for size in sizes), "--max-context", "512")
    assert [len(stage["layers"]) for stage in made["stages"]] == layers
    assert [layer for stage in made["stages"] for layer in stage["layers"]] == list(range(LAYERS))
    assert made["cache_slots"] == sum(stage["cache_slots"] for stage in made["stages"])
    assert made["kv_cache_bytes"] == plan("1GiB", "--max-context", "512")["kv_cache_bytes"]
    for number, (stage, size) in enumerate(zip(made["stages"], sizes, strict=True)):
        assert sum(stage["device_bytes"].values()) < size * MIB
        assert sum(line.startswith(f"GPU {number}, layer") for line in made["summary"]) == 1


def test_more_cards_make_a_larger_cache_and_a_longer_context(plan):
    machines = [",".join(["24MiB"] * count) for count in (1, 2, 3)]
    one, two, three = (plan(vram, "--max-context", "512") for vram in machines)
    assert 2 * one["cache_slots"] < two["cache_slots"] < three["cache_slots"] < LAYERS * EXPERTS
    one, two, three = (plan(vram, "--expert-cache", "12") for vram in machines)
    assert one["max_context"] < two["max_context"] < three["max_context"]


@pytest.mark.parametrize("size", ["120", "25%", f"{120 * EXPERT_BYTES}b"])
def test_a_named_cache_is_the_total(plan, size):
    slots = [stage["cache_slots"] for stage in plan("400MiB,200MiB", "--expert-cache", size)["stages"]]
    assert slots == ([64, 32] if "%" in size else [80, 40])


def test_stages_share_the_ram(plan):
    made = plan("24MiB,24MiB", "--ram", "70MiB")
    assert all(stage["ssd_streaming"] for stage in made["stages"])
    assert 40 * MIB < made["host_cache_bytes"] < sum(made["pinned_bytes"].values()) < 70 * MIB
    assert not plan("24MiB,24MiB", "--ram", "100MiB")["ssd_streaming"]


def test_bad_lists_are_refused(plan):
    assert "too few for 13 devices" in plan(",".join(["1GiB"] * 13), status=2)
    assert "must be a size" in plan("1GiB,", status=2)
    assert "no room" in plan("1GiB,1KiB", status=1)


def shares(path, *devices):
    offers = [Offer(host, name, name != "cpu", free * MIB, 0, 1000 * MIB) for host, name, free in devices]
    with ModelFile(path) as file:
        return divide(read_network(file), offers, parse_request())


@pytest.mark.parametrize(("vram", "on_the_cpu"), [(20, 9), (53, 4), (500, 1)])
def test_a_processor_takes_what_the_gpus_cannot_hold(path, vram, on_the_cpu):
    assert len(shares(path, ("a", "cpu", 1000), ("a", "gpu", vram))[0].layers) == on_the_cpu


def test_only_stages_on_one_device_or_host_divide_its_memory(path):
    made = shares(path, ("a", "gpu 0", 60), ("a", "gpu 0", 60), ("b", "gpu 1", 60))
    assert [(len(share.layers), share.device_bytes // MIB) for share in made] == [(3, 30), (3, 30), (6, 60)]
    assert [round(share.host_bytes / MIB) for share in made] == [500, 500, 1000]


def test_all_means_every_discrete_gpu(monkeypatch):
    (processor,) = strata_cpu.plugin.devices()
    assert parse_devices("cpu", "all") == [("cpu", 0)]
    kinds = {"unified_memory": False}, {}, {"unified_memory": False, "has_carve_out": True}, {"unified_memory": False}
    devices = [replace(processor, index=index, is_gpu=True, **kind) for index, kind in enumerate(kinds)]
    monkeypatch.setattr(strata_cpu.plugin, "devices", lambda: devices)
    assert parse_devices("cpu", " ALL") == [("cpu", 0), ("cpu", 3)]
    assert parse_devices("auto", "1, CUDA:0") == parse_devices("auto", (1, "cuda:0")) == [("auto", 1), ("cuda", 0)]


def test_dense_weights_that_do_not_fit_stay_in_ram(plan, wide):
    sizes = 60, 30, 22, 16
    plans = [plan(f"{size}MiB", "--max-context", "256", path=wide) for size in sizes]
    layers, whole = [made["dense_layers_in_ram"] for made in plans], plans[0]["device_bytes"]["dense weights"]
    assert 0 == layers[0] < layers[1] < layers[2] < layers[3] and whole > 26 * MIB
    for made, size in zip(plans[1:], sizes[1:], strict=True):
        assert f"of {made['dense_layers_in_ram']} layers, cross PCIe from RAM" in made["summary"][2]
        assert made["device_bytes"]["dense weights"] + made["pinned_bytes"]["dense weights"] == pytest.approx(
            whole, 0.01
        )
        assert sum(made["device_bytes"].values()) < size * MIB and made["cache_slots"] >= 8
    assert plan("22MiB", "--max-context", "256", "--expert-cache", "40", path=wide)["dense_layers_in_ram"] > layers[2]
    assert "no room" in plan("3MiB", path=wide, status=1)


def test_layers_go_to_ram_before_the_context_or_the_chunk_gets_very_short(plan, wide):
    halved, kept, cramped = (plan(f"{size}MiB", path=wide) for size in (48, 38, 16))
    assert 1024 <= halved["max_context"] < 2048 and not halved["dense_layers_in_ram"]
    assert kept["max_context"] == 2048 and kept["dense_layers_in_ram"]
    assert 256 <= cramped["max_context"] < 2048 and cramped["dense_layers_in_ram"]
    named = plan("40MiB", "--max-context", "256", "--prefill", "auto:256", path=wide)
    assert named["prompt_chunk"] == 256 and named["dense_layers_in_ram"]
