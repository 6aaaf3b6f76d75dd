"""Memory plans on runtimes that report what users' machines report. The sizes are theirs, with MiB for GiB."""

import logging
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest

import strata_core as strata
import strata_cpu
from strata_core.api.model import engine_of
from strata_core.engine import placement
from strata_core.runtime import host_memory, memory
from strata_core.util.sizes import MIB
from support.tiny_models import write_model

LAYERS, EXPERTS, EXPERT_BYTES = 4, 77, 3 * 256 * 272  # 61 MiB of experts, in a file of 63
IDS = list(range(20))


@dataclass(frozen=True)
class Machine:
    ram: int  # available
    reported: int  # as free, by the driver
    unified: bool = False
    registers: bool = True
    pins: float = np.inf
    mapping_is_slow: bool = False


class Driver:
    """The CPU's runtime, under a machine's limits."""

    def __init__(self, runtime, machine):
        self._runtime, self._machine, self._taken = runtime, machine, {}

    def _total(self, pinned):
        return sum(nbytes for nbytes, is_pinned in self._taken.values() if is_pinned == pinned)

    def free_bytes(self):
        return self._machine.reported * MIB - self._total(False)

    def allocate(self, nbytes, pinned):
        if nbytes > (self._machine.pins * MIB - self._total(True) if pinned else self.free_bytes()):
            return 0
        self._taken[address := self._runtime.allocate(nbytes, pinned)] = nbytes, pinned
        return address

    def free(self, address, pinned):
        del self._taken[address]
        self._runtime.free(address, pinned)

    def register_host(self, address, nbytes):
        return address if self._machine.registers and nbytes <= self._machine.pins * MIB else 0

    def __getattr__(self, name):
        return getattr(self._runtime, name)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "m.gguf", layers=LAYERS, experts=EXPERTS)


@pytest.fixture(scope="module")
def expected(path):
    with strata.load(path, "cpu", max_context=64) as model:
        return model.logits(IDS), list(model.generate(IDS, 6))


@pytest.fixture
def load(path, expected, monkeypatch, settings, caplog):
    """Runs the model on that machine, checks its results, and returns its plan and what it took."""
    (processor,), open_memory = strata_cpu.plugin.devices(), memory.Memory.__init__
    settings(VRAM_HEADROOM_MIB=1, RING_MIB=1, PROMPT_CHUNK=64)
    monkeypatch.setattr(memory, "_PINNED_RESERVE", 2 * MIB)
    caplog.set_level(logging.INFO)

    def load(machine, **options):
        device = replace(processor, is_gpu=True, unified_memory=machine.unified)
        monkeypatch.setattr(strata_cpu.plugin, "devices", lambda: [device])
        monkeypatch.setattr(host_memory, "available_bytes", lambda: machine.ram * MIB)
        monkeypatch.setattr(
            memory.Memory, "__init__", lambda m, runtime, *rest: open_memory(m, Driver(runtime, machine), *rest)
        )
        monkeypatch.setattr(placement, "mapping_is_slow", lambda *_: machine.mapping_is_slow)
        with strata.load(path, "cpu", max_context=64, **options) as model:
            assert np.array_equal(model.logits(IDS), expected[0]) and list(model.generate(IDS, 6)) == expected[1]
            engine = engine_of(model)
            on_device, pinned = (engine.backend.memory.taken(pinned) for pinned in (False, True))
            assert pinned.total() + machine.unified * on_device.total() <= machine.ram * MIB
            return engine.runner.plan, on_device, pinned

    return load


@pytest.mark.parametrize("reported", [52, 121], ids=["the page cache counted as used", "all of the RAM"])
def test_a_dgx_spark_reads_the_file_in_place(load, reported):
    plan, on_device, pinned = load(Machine(ram=115, reported=reported, unified=True))
    assert not plan.cache.pools and not plan.host_cache
    assert on_device["dense weights"] < 0.1 * MIB < 60 * MIB < pinned["the mapped file"]


def test_a_strix_halo_maps_a_file_that_is_larger_than_its_gtt(load):
    plan, _, _ = load(Machine(ram=120, reported=60, unified=True))
    assert not plan.cache.pools and not plan.host_cache


def test_a_strix_halo_keeps_every_expert_in_a_carve_out_that_is_larger_than_its_ram(load):
    plan, _, _ = load(Machine(ram=28, reported=96))
    assert plan.cache.is_complete and plan.host_cache.nbytes < 4 * MIB


def test_a_file_beyond_the_ram_uses_both_the_gtt_and_the_rest_of_the_ram(load):
    plan, _, _ = load(Machine(ram=56, reported=28, unified=True))
    assert plan.cache.nbytes > 22 * MIB and plan.host_cache.nbytes > 15 * MIB


@pytest.mark.parametrize(("ram", "gtt", "cached"), [(120, 110, (1, 1)), (120, 60, (0.5, 0.99)), (80, 40, (0, 0))])
def test_weights_leave_a_slow_mapping_as_far_as_they_fit(load, ram, gtt, cached):
    plan, on_device, _ = load(Machine(ram=ram, reported=gtt, unified=True, mapping_is_slow=True))
    assert cached[0] <= plan.cache.slots / (LAYERS * EXPERTS) <= cached[1]
    assert on_device["dense weights"] > MIB and not plan.host_cache


def test_a_refused_mapping_is_copied_to_pinned_memory(load, caplog):
    _, _, pinned = load(Machine(ram=100, reported=24, registers=False))
    assert pinned["a copy of the experts"] == LAYERS * EXPERTS * EXPERT_BYTES
    assert "copied to pinned memory" in caplog.text and "pinned ring" not in caplog.text


def test_no_copy_is_made_for_a_cache_that_holds_every_expert(load, caplog):
    _, _, pinned = load(Machine(ram=100, reported=96, registers=False))
    assert not pinned["a copy of the experts"] and "pinned ring" not in caplog.text


@pytest.mark.parametrize("pins", [4, 62, 63, 66])
def test_wsl2_loads_however_little_of_the_file_it_can_pin(load, caplog, pins):
    _, _, pinned = load(Machine(ram=100, reported=24, registers=False, pins=pins))
    assert bool(pinned["a copy of the experts"]) != ("pinned ring" in caplog.text) == (pins < 66)


def test_wsl2_has_a_host_cache_that_is_not_pinned(load):
    plan, _, pinned = load(Machine(ram=50, reported=12, registers=False, pins=4))
    assert plan.host_cache.nbytes > 34 * MIB and not pinned["host cache"]


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize(("ram", "reported"), [(1, 100), (100, 1), (3, 3), (70, 2)])
def test_a_refusal_shows_no_negative_size(load, ram, reported, unified):
    with pytest.raises(strata.StrataError) as refusal:
        load(Machine(ram, reported, unified), expert_cache="100%", host_cache=100)
    assert not re.search(r"-\d", str(refusal.value))


def test_a_gpu_is_never_handed_the_files_own_pages_to_upload(load, path, monkeypatch, settings):
    sources, files = [], []

    def copy(driver, target, source, nbytes):
        sources.append((source, nbytes))
        driver._runtime.copy(target, source, nbytes)

    def register(driver, address, nbytes):
        files.append(range(address, address + nbytes))
        return 0

    settings(REFILL_PARTS=1)
    monkeypatch.setattr(Driver, "copy", copy, raising=False)
    monkeypatch.setattr(Driver, "register_host", register)
    monkeypatch.setattr(memory, "_UPLOAD_PIECE", 1 << 14)
    load(Machine(ram=100, reported=24, pins=4))
    assert files and not any(source in file for source, _ in sources for file in files)
    assert [nbytes for _, nbytes in sources].count(1 << 14) > 50
