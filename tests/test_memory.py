"""Counting memory, and surviving its lack."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import strata_core as strata
from strata_core.runtime import host_memory
from strata_core.runtime.interface import Device
from strata_core.runtime.memory import Memory
from strata_core.weights.gguf_file import FileTensor, ModelFile, Shard
from support.tiny_models import write_experts, write_model

GIB = 1 << 30
CARD = Device(0, "a card", "sm_90", unified_memory=False)


def runtime_that_tells_only_its_total(total):
    addresses = iter(range(16, 1 << 20, 16))
    return SimpleNamespace(
        free_bytes=lambda: total,
        allocate=lambda *_: next(addresses),
        register_host=lambda address, _: address,
        free=lambda *_: None,
        synchronise=None,
    )


@pytest.fixture
def host_of_4_gib(monkeypatch):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 4 * GIB)


@pytest.mark.parametrize(("unified", "free"), [(False, 5 * GIB), (True, GIB)])
def test_what_has_been_taken_is_not_free(host_of_4_gib, unified, free):
    memory = Memory(runtime_that_tells_only_its_total(8 * GIB), replace(CARD, unified_memory=unified), True)
    memory.allocate(3 * GIB, "weights")
    assert memory.free_bytes() == free


def test_shards_share_one_allowance_for_pinning(host_of_4_gib, tmp_path):
    memory = Memory(runtime_that_tells_only_its_total(GIB), CARD, True)
    data = np.empty(9 * GIB // 2, np.uint8).reshape(3, -1)  # never touched
    shards = [Shard(tmp_path / f"{n}.gguf", part, None) for n, part in enumerate(data, 1)]
    mapped = [memory.map(FileTensor("", (), 0, shard, 32, 0)) for shard in shards]
    assert [tensor.address for tensor in mapped] == [shards[0].address + 32, shards[1].address + 32, 0]


def test_a_lookup_table_is_not_pinned_with_its_file(tmp_path):
    extra = {"per_layer_token_embd.weight": np.zeros((4096, 256), np.float32), "last": np.ones(8, np.float32)}
    memory = Memory(runtime_that_tells_only_its_total(GIB), CARD, True)
    with ModelFile(write_experts(tmp_path / "m.gguf", extra_tensors=extra)) as file:
        others = [tensor for name, tensor in file.tensors.items() if "per_layer" not in name]
        assert all(memory.map(tensor).address == tensor.address for tensor in others) and len(memory._mappings) == 2
        assert 0 <= memory.taken(pinned=True).total() - (file.shards[0].nbytes - (4 << 20)) <= 8192


def test_a_container_has_only_what_it_does_not_hold(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("5000\n")
    (tmp_path / "memory.stat").write_text("anon 1200\nfile 3000\n")
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path)
    assert host_memory.available_bytes() == 3800


def test_the_limit_of_a_job_may_be_on_a_group_above_its_own(tmp_path, monkeypatch):
    for group, limit in ("jobs", "5000"), ("jobs/7", "max"):
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(limit)
        (tmp_path / group / "memory.stat").write_text("anon 1000\n")
    (tmp_path / "own").write_text("3:cpu:/other\n0::/jobs/7\n")
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "own")
    assert host_memory.available_bytes() == 4000


def test_a_context_beyond_the_hosts_memory_is_refused(host_of_4_gib, tmp_path):
    with pytest.raises(strata.StrataError, match=r"no room for .* keys and values for 4,000,000 tokens"):
        strata.load(write_model(tmp_path / "m.gguf", layers=3), "cpu", max_context=4_000_000)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_use_and_close_what_it_inherited(monkeypatch):
    monkeypatch.setenv("STRATA_THREADS", "3")
    x = np.ones((1, 512), np.float32)
    with strata.Linear(np.ones((512, 512), np.float32), backend="cpu") as linear:
        linear(x)
        time.sleep(0.1)  # until the workers sleep
        if not (child := os.fork()):
            signal.alarm(20)
            is_right = all((linear(x) == 512).all() for _ in range(3))
            linear.close()
            os._exit(0 if is_right else 1)
        assert os.waitpid(child, 0)[1] == 0


RETURNED = """
import re
import numpy as np
from strata_core.runtime.registry import open_backend

def resident():
    return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

np.empty(30 << 20, np.uint8)  # once it has freed this, glibc serves smaller requests from its heap
block = np.ones(8 << 20, np.uint8)
with open_backend("cpu") as backend:
    for _ in range(8):
        backend.memory.place(block, "weights")
    later = block.copy()  # which keeps the heap from shrinking
    before = resident()
print(before - resident())
"""


def test_closing_gives_host_memory_back_to_the_system():
    assert int(subprocess.check_output([sys.executable, "-c", RETURNED])) >= 60
