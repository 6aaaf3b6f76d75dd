"""The parts of the SYCL plugin that need no GPU."""

import os
import sys
from types import SimpleNamespace

import pytest

from strata_sycl import compiler, descriptors, probe


@pytest.mark.parametrize(
    ("icpx", "runtime", "clash"),
    [
        ("2025.3.2", "2025.3.2", False),
        ("2025.1.0", "2025.3.2", False),
        ("2025.3.2", "2026.0.0", True),
        ("2025.3.2", "2025.1.1", True),
    ],
)
def test_icpx_must_go_with_the_sycl_runtime(icpx, runtime, clash):
    assert bool(compiler.version_clashes(f"Intel(R) oneAPI DPC++/C++ Compiler {icpx}", runtime)) == clash


@pytest.fixture
def listed(monkeypatch):
    """The devices of a fake dpctl."""
    devices = []
    monkeypatch.setitem(sys.modules, "dpctl", SimpleNamespace(get_devices=lambda: devices))
    monkeypatch.setattr("os.environ", dict(os.environ))
    return devices


# The numbers are those of oneAPI 2025.3's device_architecture.def.
@pytest.mark.parametrize(
    ("name", "reported", "is_integrated", "architecture"),
    [
        ("Intel(R) Graphics [0xe223]", 0x0500800000, False, "xe2"),
        ("Intel(R) Arc(TM) Pro B60 Graphics", 0x0500400400, False, "xe2"),
        ("Intel(R) Arc(TM) 140V GPU (16GB)", 0x0501000400, True, "xe2"),
        ("Intel(R) Arc(TM) B390 GPU", 0x0780000400, True, "xe2"),
        ("Intel(R) Arc(TM) A770 Graphics", 0x030DC00800, False, "xe_hpg"),
        ("Intel(R) Graphics [0x56a5]", 0x030E000500, False, "xe_hpg"),
        ("Intel(R) Arc(TM) Graphics", 0x0311C00400, True, "intel_gpu"),
        ("Intel(R) Data Center GPU Max 1550", 0x030F000700, False, "intel_gpu"),
        ("Intel(R) Iris(R) Xe Graphics", 0x0300000000, True, "intel_gpu"),
        ("Intel(R) Arc(TM) B999 Graphics", 0x9900000000000000, False, "intel_gpu"),  # `unknown`
    ],
)
def test_an_intel_gpu_is_what_it_reports(listed, monkeypatch, name, reported, is_integrated, architecture):
    monkeypatch.setattr(descriptors, "architecture", lambda _: reported)
    monkeypatch.setattr(descriptors, "has_host_memory", lambda _: is_integrated)
    traits = {"is_gpu": True, "has_aspect_usm_device_allocations": True, "backend": SimpleNamespace(name="level_zero")}
    listed.append(SimpleNamespace(name=name, sub_group_sizes=[8, 16, 32], max_mem_alloc_size=1 << 32, **traits))
    (device,) = probe.devices()
    assert (device.architecture, device.unified_memory) == (architecture, is_integrated)
    assert device.subgroup_widths == (16, 32)


@pytest.mark.parametrize("own", [None, "0", "1"])
def test_the_persistent_cache_is_left_to_the_user(listed, own):
    os.environ.pop("SYCL_CACHE_PERSISTENT", None)
    os.environ.update({"SYCL_CACHE_PERSISTENT": own} if own else {})
    probe.sycl_devices()
    assert os.environ.get("SYCL_CACHE_PERSISTENT") == own


def test_the_real_runtime_answers(backend_name):
    if backend_name != "sycl":
        pytest.skip("it asks libsycl")
    for found in probe.sycl_devices():
        if found.is_cpu:
            assert descriptors.has_host_memory(found)
            assert descriptors.architecture(found) >> 56 in (0x03, 0x99)  # an Intel processor, or any other
        elif "Intel" in found.vendor:
            assert descriptors.architecture(found) >> 56 in (0x00, 0x99)
