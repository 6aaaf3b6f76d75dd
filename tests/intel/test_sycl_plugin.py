"""The parts of the CUDA and SYCL plugins that need no device."""

from types import SimpleNamespace

import pytest

from strata_core.backend.backend import import_binding
from strata_core.backend.builder import BINDING, UNTYPED, Builder
from strata_core.errors import BackendError
from strata_cuda import compiler as cuda_compiler
from strata_sycl import compiler as sycl_compiler
from strata_sycl import probe as sycl_probe
from support.oracles import is_required


def fake_nvcc(folder, release):
    (folder / "bin").mkdir(parents=True)
    script = folder / "bin" / "nvcc"
    script.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}'\necho '#$ TOP={folder}'\n")
    script.chmod(0o755)
    return str(script)


def test_the_system_toolkit_is_preferred_only_if_the_driver_runs_it(tmp_path, monkeypatch):
    system, wheel = fake_nvcc(tmp_path / "system", "14.1"), fake_nvcc(tmp_path / "site/nvidia/cu13", "13.0")
    monkeypatch.delenv("STRATA_NVCC", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "system"))
    monkeypatch.setenv("PATH", str(tmp_path / "system/bin"))
    monkeypatch.setenv("CXX", "/bin/true")
    monkeypatch.setattr("sys.path", [str(tmp_path / "site")])
    assert cuda_compiler.toolchain("sm_90", driver=14).compile[0] == system
    assert cuda_compiler.toolchain("sm_90", driver=13).compile[0] == wheel
    with pytest.raises(BackendError, match="is CUDA 14 but the driver runs only 12"):
        cuda_compiler.toolchain("sm_90", driver=12)
    assert len(cuda_compiler.clashes(driver=12)) == 2


@pytest.mark.skipif(not is_required("cuda"), reason="slow; set STRATA_TEST_TOOLCHAINS=cuda")
@pytest.mark.parametrize("architecture", ["sm_75", "sm_86", "sm_90", "sm_120"])
def test_cuda_compiles_and_its_kernels_load(architecture):
    """.ci/run compiles every type for sm_90. The binding is host code, the same for each architecture."""
    host, builder = (Builder(cuda_compiler.toolchain(name, None)) for name in ("sm_90", architecture))
    host.build([BINDING])
    builder.build([UNTYPED, "Q4_K", "BF16"])
    module = import_binding(host.module_name, host.path(BINDING))
    module.find_entry(str(builder.path("Q4_K")), "Product", "subgroup")
    with pytest.raises(RuntimeError, match="no implementation 'other' of Product"):
        module.find_entry(str(builder.path("Q4_K")), "Product", "other")


@pytest.mark.parametrize(
    ("compiler", "runtime", "clash"),
    [
        ("2025.3.2", "2025.3.2", False),
        ("2025.1.0", "2025.3.2", False),
        ("2025.3.2", "2026.0.0", True),
        ("2025.3.2", "2025.1.1", True),
    ],
)
def test_icpx_must_go_with_the_sycl_runtime(compiler, runtime, clash):
    assert bool(sycl_compiler.version_clashes(f"Intel(R) oneAPI DPC++/C++ Compiler {compiler}", runtime)) == clash


@pytest.mark.parametrize(
    ("name", "architecture", "unified"),
    [
        ("Intel(R) Arc(TM) A770 Graphics", "xe_hpg", False),
        ("Intel(R) Arc(TM) Pro B60 Graphics", "xe2", False),
        ("Intel(R) Arc(TM) 140V GPU (16GB)", "xe2", True),
        ("Intel(R) Iris(R) Xe Graphics", "intel_gpu", True),
    ],
)
def test_intel_gpus_are_told_by_name(name, architecture, unified):
    found = SimpleNamespace(name=name, is_gpu=True, sub_group_sizes=[8, 16, 32], max_mem_alloc_size=1 << 32)
    device = sycl_probe._describe(0, found)
    assert (device.architecture, device.unified_memory, device.subgroup_widths) == (architecture, unified, (16, 32))
