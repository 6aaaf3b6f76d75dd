"""What the CPU plugin makes of the machine, on made-up /proc and /sys folders."""

import os
import platform

import pytest

from strata_core.runtime.builder import Builder
from strata_core.util.errors import BackendError
from strata_cpu import plugin, probe

V1, V2 = "sys/fs/cgroup/cpu,cpuacct/", "sys/fs/cgroup/"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "ROOT", tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return write


@pytest.mark.parametrize(("allowed", "cores"), [(range(8), 4), ([0, 4], 1), ([0, 1, 5], 2)])
def test_a_core_counts_once_however_many_of_its_threads_are_allowed(machine, monkeypatch, allowed, cores):
    machine({f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    assert probe.usable_cores() == cores


@pytest.mark.parametrize(
    ("group", "files", "cores"),
    [
        ("", {}, 8),
        ("0::/", {V2 + "cpu.max": "max 100000"}, 8),
        ("0::/", {V2 + "cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {V2 + "a/b/cpu.max": "600000 100000", V2 + "a/cpu.max": "350000 100000"}, 3),
        ("3:cpu,cpuacct:/hidden", {V1 + "cpu.cfs_quota_us": "200000", V1 + "cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu,cpuacct:/", {V1 + "cpu.cfs_quota_us": "-1", V1 + "cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_tightest_quota_bounds_the_threads(machine, monkeypatch, group, files, cores):
    machine({"proc/self/cgroup": group, **files})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert probe.usable_cores() == cores


def test_processors_with_other_features_do_not_share_a_build(machine):
    folders = set()
    for flags in ("sse2 avx2", "sse2 avx2 avx512f"):
        machine({"proc/cpuinfo": f"cpu family\t: 6\nmodel name\t: Example\nflags\t\t: {flags}"})
        folders.add(Builder(plugin.toolchain(platform.machine(), 32)).folder)
    assert len(folders) == 2
    assert plugin.devices()[0].name == "Example"


def test_another_architecture_is_refused():
    with pytest.raises(BackendError, match="not for 'sm_90'"):
        plugin.toolchain("sm_90", 32)
