"""What a real nvcc must do, with no device."""

import os
import re
import subprocess

import pytest

from strata_core.runtime.backend import import_binding
from strata_core.runtime.builder import BINDING, UNTYPED, Builder
from strata_cuda import compiler
from support import older_card
from support.oracles import is_required

pytestmark = pytest.mark.skipif(not is_required("cuda"), reason="slow; set STRATA_TEST_TOOLCHAINS=cuda")


@pytest.mark.parametrize("architecture", ["sm_75", "sm_86", "sm_90", "sm_120"])
def test_cuda_compiles_and_its_kernels_load(architecture):
    """.ci/run compiles more types for sm_90. The binding is host code, the same for each architecture."""
    host, builder = (Builder(compiler.toolchain(name, None)) for name in ("sm_90", architecture))
    host.build([BINDING])
    builder.build([UNTYPED, "Q4_K", "BF16"])
    module = import_binding(host.module_name, host.path(BINDING))
    module.find_entry(str(builder.path("Q4_K")), "Gemv", "subgroup")
    with pytest.raises(RuntimeError, match="no implementation 'other' of Gemv"):
        module.find_entry(str(builder.path("Q4_K")), "Gemv", "other")


def test_no_ptx_is_left_for_an_older_driver_to_refuse():
    plan = [*compiler.toolchain("sm_90", None).compile, "--dryrun", os.devnull]
    listing = subprocess.check_output(plan, stderr=subprocess.STDOUT, text=True)
    assert set(re.findall(r"--image3=kind=(\w+)", listing)) == {"elf"}


@pytest.mark.skipif(not is_required("glibc"), reason="it needs .ci/install-glibc, and glibc in STRATA_TEST_TOOLCHAINS")
def test_kernels_compile_against_glibc_2_42(monkeypatch):
    """It declares C23's rsqrt, which clashes with the declaration in the headers of CUDA 13.0."""
    host = os.environ["STRATA_TEST_GLIBC_CXX"]
    minor = subprocess.check_output([host, "-E", "-P", "-xc++", "-"], input=b"#include <cmath>\n__GLIBC_MINOR__")
    assert int(minor.split()[-1]) >= 42
    monkeypatch.setenv("CXX", host)
    Builder(compiler.toolchain("sm_120", None)).build(["Q8_0"])


def test_an_older_cards_code_compiles_for_hopper_with_its_launches_counted():
    builder = Builder(older_card.toolchain("sm_75"))
    builder.build(["F32"])
    assert older_card.launches(builder.path("F32")) == 0
    assert b"older_card_launch" in builder.path("F32").read_bytes()  # only a call instantiates that template
