"""Builds for each family of AMD GPU, and reads the code that comes out."""

import os
import subprocess
import sys

import pytest

from strata_core.runtime.builder import BINDING, UNTYPED, Builder
from strata_rocm import plugin

from .code_object import CodeObject

pytestmark = pytest.mark.usefixtures("toolchain")

USUAL = (UNTYPED, "Q4_K")


@pytest.mark.parametrize(
    ("architecture", "width", "dot", "units"),
    [
        ("gfx1151", 32, "v_dot4_i32_iu8", (*USUAL, "Q6_K", "Q8_0", "F16", "IQ2_XS")),
        ("gfx1151", 64, "v_dot4_i32_iu8", USUAL),
        ("gfx1100", 32, "v_dot4_i32_iu8", USUAL),
        ("gfx1201", 32, "v_dot4_i32_iu8", USUAL),
        ("gfx942", 64, "v_dot4c_i32_i8", USUAL),
        ("gfx1012", 32, "v_dot4c_i32_i8", USUAL),
        ("gfx1010", 64, None, ("Q4_K",)),  # takes both fallbacks: it has no dot instruction and no v_permlane64
    ],
)
def test_hot_kernels_use_no_scratch_and_the_native_dot(architecture, width, dot, units):
    builder = Builder(plugin.toolchain(architecture, width))
    builder.build(units)
    for unit in units:
        code = CodeObject(builder.path(unit))
        assert code.notes["amdhsa.target"].endswith(architecture)
        hot = {name: notes for name, notes in code.kernels.items() if "Portable" not in name}
        assert {notes[".wavefront_size"] for notes in hot.values()} == {width}
        scratch = [
            n for n, notes in hot.items() if notes[".private_segment_fixed_size"] or notes[".uses_dynamic_stack"]
        ]
        assert not scratch
        if dot and unit not in (UNTYPED, "F16"):
            products = [name for name in hot if "Gemv" in name and "Gemm" not in name]
            assert {any(opcode.startswith(dot) for opcode in code.opcodes(name)) for name in products} == {True}


def test_the_binding_and_kernels_load_with_the_real_runtime(toolchain):
    builder = Builder(toolchain)
    builder.build([BINDING, *USUAL])
    script = f"""
from strata_core.runtime.backend import import_binding
module = import_binding({builder.module_name!r}, {str(builder.path(BINDING))!r})
module.find_entry({str(builder.path("Q4_K"))!r}, "Gemv", "subgroup")
try:
    module.Queue(1000, 1, True, False)
except RuntimeError as error:
    print(error)
"""
    # conda's runtime needs conda's libstdc++, which must be found before NumPy loads the system's.
    folder = next(flag.removeprefix("-L") for flag in toolchain.link if flag.startswith("-L"))
    environment = {**os.environ, "LD_LIBRARY_PATH": folder}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.startswith("HIP failed to select the device: ")
