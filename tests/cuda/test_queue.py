"""The CUDA queue's registration and free memory, against a fake runtime that is compiled with NVIDIA's headers."""

import subprocess
from pathlib import Path

import pytest

from strata_core.runtime.builder import COMMON
from strata_core.util.errors import BackendError
from strata_cuda import plugin
from support.oracles import is_required


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    try:
        toolchain = plugin.toolchain("sm_90", 32)
    except BackendError as error:
        (pytest.fail if is_required("cuda") else pytest.skip)(str(error))
    program, source = tmp_path_factory.mktemp("cuda") / "fake", Path(__file__).with_name("fake_runtime.cpp")
    flags = "-std=c++17", "-pthread", f"-I{toolchain.folder}", f"-I{COMMON}"
    subprocess.run([*toolchain.host_compile, *flags, source, "-o", program], check=True)

    def run(read_only=True, host_page_tables=False, integrated=False, read_only_works=True):
        words = (str(int(flag)) for flag in (read_only, host_page_tables, integrated, read_only_works))
        names = "is_registered", "attempts", "last_error", "free"
        return dict(zip(names, map(int, subprocess.check_output([program, *words]).split()), strict=True))

    return run


@pytest.mark.parametrize(
    ("machine", "is_registered", "attempts"),
    [
        ({}, True, 1),
        ({"read_only": False}, False, 0),
        ({"read_only_works": False}, False, 1),
        ({"read_only": False, "host_page_tables": True}, True, 1),
        ({"read_only_works": False, "host_page_tables": True}, True, 2),
    ],
    ids=["driver 580", "driver 595", "WSL2", "GB10", "GB10 that claims the flag"],
)
def test_a_mapping_is_registered_in_a_way_that_the_device_supports(run, machine, is_registered, attempts):
    found = run(**machine)
    assert (found["is_registered"], found["attempts"], found["last_error"]) == (is_registered, attempts, 0)


def test_an_integrated_gpu_does_not_count_the_page_cache_as_used(run):
    assert (run()["free"], run(integrated=True)["free"]) == (52, 121)
