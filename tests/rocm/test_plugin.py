"""The probe against a mock of hip-python, and the recipe against a mock of ROCm's folder."""

import sys
from enum import IntEnum
from types import SimpleNamespace

import pytest

from strata_core.runtime.interface import Device
from strata_core.util.errors import BackendError
from strata_rocm import plugin

Status = IntEnum("Status", {"hipSuccess": 0, "hipErrorNoDevice": 100})
GPUS = [
    {"name": b"Radeon 8060S\0\0", "gcnArchName": b"gfx1151", "integrated": 0},
    {"name": b"Instinct MI300A", "gcnArchName": b"gfx942:sramecc+:xnack-", "integrated": 1},
    {"name": b"", "gcnArchName": b"gfx1012:xnack-", "integrated": 0},
]
for number, gpu in enumerate(GPUS):
    gpu.update(pciDomainID=0, pciBusID=0xC6 + number, pciDeviceID=0, totalGlobalMem=1 << 30)


@pytest.fixture
def no_hip(monkeypatch):
    for name in ("rocm.bindings", "hip"):
        monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture(params=["rocm.bindings", "hip"])
def hip(request, no_hip, monkeypatch):
    def returning(index):
        return Status(0), SimpleNamespace(**GPUS[index])

    def filling(properties, index):
        vars(properties).update(GPUS[index])
        return (Status(0),)

    mock = SimpleNamespace(
        hipGetDeviceCount=lambda: (Status(0), len(GPUS)),
        hipRuntimeGetVersion=lambda: (Status(0), 70_253_210),
        hipGetDeviceProperties=filling if request.param == "hip" else returning,
        hipDeviceProp_t=SimpleNamespace,
    )
    monkeypatch.setitem(sys.modules, request.param, SimpleNamespace(hip=mock))
    return mock


@pytest.fixture
def rocm(tmp_path, monkeypatch):
    files = {
        "bin/hipcc": "#!/bin/sh\necho HIP version: 6.4",
        "bin/clang++": "#!/bin/sh\necho clang version 19",
        "include/hip/hip_version.h": "#define HIP_VERSION_MAJOR 6\n#define HIP_VERSION_MINOR 4\n",
        "lib/libamdhip64.so.6": "",
        "amdgcn/bitcode/ockl.bc": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.delenv("STRATA_HIPCC", raising=False)
    return tmp_path


def test_devices_lose_their_features_and_apus_are_unified(hip):
    assert plugin.devices() == [
        Device(0, "Radeon 8060S", "gfx1151", True, (32, 64)),
        Device(1, "Instinct MI300A", "gfx942", True, (64,)),
        Device(2, "gfx1012", "gfx1012", False, (32, 64)),
    ]


@pytest.mark.parametrize(
    ("vram", "gtt", "is_carved_out"),
    [(0.5, 64, False), (32, 48, False), (8, 124, False), (64, 32, True), (96, 16, True)],
)
def test_a_strix_halo_allocates_from_the_larger_of_its_carve_out_and_its_gtt(
    hip, tmp_path, monkeypatch, vram, gtt, is_carved_out
):
    (folder := tmp_path / "0000:c6:00.0").mkdir()
    for pool, gib in ("vram", vram), ("gtt", gtt):
        (folder / f"mem_info_{pool}_total").write_text(f"{int(gib * 2**30)}\n")
    monkeypatch.setattr("strata_rocm.probe._PCI_DEVICES", tmp_path)
    device = plugin.devices()[0]
    assert (device.has_carve_out, device.unified_memory) == (is_carved_out, not is_carved_out)


def test_without_amdgpus_files_more_memory_than_the_host_has_is_a_carve_out(hip, monkeypatch):
    monkeypatch.setitem(GPUS[0], "totalGlobalMem", 1 << 50)
    assert plugin.devices()[0].has_carve_out


def test_a_missing_package_names_the_extra(no_hip):
    with pytest.raises(BackendError, match=r"\[rocm\] extra"):
        plugin.devices()


def test_a_missing_library_says_to_install_rocm(hip):
    def fail():
        raise RuntimeError("failed to dlopen 'libamdhip64.so'")

    hip.hipGetDeviceCount = fail
    with pytest.raises(BackendError, match=r"libamdhip64.*install ROCm"):
        plugin.devices()


@pytest.mark.parametrize("status", Status)
def test_a_missing_device_names_the_driver(hip, status):
    hip.hipGetDeviceCount = lambda: (status, 0)
    with pytest.raises(BackendError, match="amdgpu"):
        plugin.devices()


@pytest.mark.parametrize(
    ("architecture", "asked", "target", "is_forced"),
    [
        ("gfx1151", 32, "gfx1151-wave32", False),
        ("gfx1151", 64, "gfx1151-wave64", True),
        ("gfx90a:xnack+", 32, "gfx90a-wave64", False),
        ("gfx942", 64, "gfx942-wave64", False),
    ],
)
def test_the_recipe_needs_no_device_and_takes_a_width_that_exists(rocm, no_hip, architecture, asked, target, is_forced):
    recipe = plugin.toolchain(architecture, asked)
    assert recipe.target == f"rocm-{target}"
    assert recipe.compile[0] == str(rocm / "bin/hipcc")
    assert ("-mwavefrontsize64" in recipe.compile) == is_forced


@pytest.mark.parametrize(("architecture", "width"), [("sm_90", 32), ("gfx", 32), ("gfx1151 -x", 32), ("gfx1151", 16)])
def test_a_target_that_cannot_exist_is_refused(rocm, architecture, width):
    with pytest.raises(BackendError, match="AMD"):
        plugin.toolchain(architecture, width)


def test_rocm_is_found_from_its_hipcc(rocm, monkeypatch):
    monkeypatch.delenv("ROCM_PATH")
    monkeypatch.setenv("STRATA_HIPCC", str(rocm / "bin/hipcc"))
    assert f"-L{rocm / 'lib'}" in plugin.toolchain("gfx1100", 32).link


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("lib/libamdhip64.so.6", "runtime"),
        ("include/hip/hip_version.h", "headers"),
        ("amdgcn/bitcode/ockl.bc", "device"),
    ],
)
def test_a_part_that_clang_lacks_is_named(rocm, monkeypatch, name, named):
    monkeypatch.setenv("STRATA_HIPCC", str(rocm / "bin/clang++"))
    (rocm / name).unlink()
    with pytest.raises(BackendError, match=f"lacks .*{named}.*: install"):
        plugin.toolchain("gfx1151", 32)


def test_two_releases_of_the_runtime_clash(rocm, hip):
    (clash,) = plugin.clashes()
    assert "HIP 7" in clash
    (rocm / "lib/libamdhip64.so.6").rename(rocm / "lib/libamdhip64.so.7")
    assert plugin.clashes() == []
