"""The build for Xe2's matrix engines, on a machine that has none."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import strata_core as strata
from strata_core.runtime import self_check
from strata_core.runtime.builder import UNTYPED, Builder
from strata_core.runtime.registry import choose_device, open_backend
from strata_core.weights.reference import dequantise, random_blocks
from strata_core.weights.types import TYPES
from strata_cpu import probe
from strata_sycl import compiler, plugin
from support.arena import relative_error

pytestmark = pytest.mark.any_width


@pytest.fixture
def xe2(backend_name, settings):
    if backend_name != "sycl" or os.environ.get("STRATA_SUBGROUP") != "16" or choose_device("sycl")[1].is_gpu:
        pytest.skip("it is for sycl:16 on a processor")
    settings(MATRIX_TILES=1)
    return compiler.toolchain("xe2", 16)


def test_the_tile_is_right_on_a_stand_in_for_joint_matrix(xe2, monkeypatch):
    header = Path(__file__).with_name("stand_in.h")
    changed = replace(xe2, identity=xe2.identity + header.read_text(), compile=[*xe2.compile, "-include", str(header)])
    monkeypatch.setattr(plugin, "toolchain", lambda *_: changed)
    with open_backend("sycl", overrides={"SELF_CHECK": 0}) as backend:
        assert self_check.matmul_error(backend, TYPES["Q4_K"], tiled=True) < 0.005
        assert self_check.attention_error(backend) < 0.002
    with open_backend("sycl", overrides={"SELF_CHECK": 0, "TILE_TYPE": "int8"}) as backend:
        for name in "Q4_K", "Q6_K":  # the second has a scale for each half of a unit
            assert self_check.matmul_error(backend, TYPES[name], tiled=True) < self_check.TOLERANCE


@pytest.mark.skipif(
    "amx_tile" in probe.features().split(),
    reason="with AMX the runtime does not refuse the GPU's tile, and makes illegal instructions of it",
)
def test_a_device_that_refuses_the_tile_gets_the_decode_kernels(xe2, monkeypatch, caplog):
    monkeypatch.setattr(plugin, "toolchain", lambda *_: xe2)
    rng = np.random.default_rng(0)
    blocks, x = random_blocks(TYPES["Q4_K"], 16, 256, rng), rng.standard_normal((20, 256), np.float32)
    with strata.Linear(blocks, "Q4_K", backend="sycl") as linear:
        assert relative_error(linear(x), x @ dequantise(blocks, "Q4_K").astype(float).T) < 0.02
    assert "SYCL failed to launch a kernel" in caplog.text and "slower decode kernels" in caplog.text


@pytest.mark.skipif(not shutil.which("ocloc"), reason="it needs ocloc, the compiler of Intel's GPU driver")
@pytest.mark.parametrize("unit", [UNTYPED, "Q4_K"])
def test_the_gpus_compiler_makes_matrix_instructions(xe2, tmp_path, unit):
    builder = Builder(xe2)
    builder.build([unit])
    extract = Path(xe2.compile[0]).resolve().with_name("compiler") / "clang-offload-extract"
    subprocess.run([extract, "-q", "--stem=kernel", builder.path(unit)], cwd=tmp_path, check=True)
    tiled = [path for path in tmp_path.iterdir() if b"SPV_KHR_cooperative_matrix" in path.read_bytes()]
    assert len(tiled) >= 2
    for path in tiled:
        dump = path.with_name(f"{path.name}.dump")
        environment = os.environ | {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(dump)}
        command = ["ocloc", "compile", "-spirv_input", "-file", path, "-device", "bmg-g21"]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
        assert any("dpas" in listing.read_text() for listing in dump.glob("*.asm"))
