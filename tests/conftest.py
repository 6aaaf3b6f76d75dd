"""Runs each test that takes `backend_name` or `backend` on every backend present.

STRATA_TEST_BACKENDS lists the backends to use instead, and those fail when they are absent. A number after a name
is a sub-group width: "cpu sycl:16 sycl:32". The marks let .ci/run divide a slow backend's tests between its widths.
"""

import os
import re
from functools import cache

import pytest

from strata_core.cli.main import main
from strata_core.engine.draft_policy import DraftPolicy
from strata_core.engine.drafters import MAX_DRAFT_TOKENS
from strata_core.ops import Gemm
from strata_core.runtime.registry import choose_device, load_plugin, open_backend, plugin_names
from strata_core.util.errors import BackendError
from strata_core.weights.types import TYPES
from support.arena import Arena

RARE_TYPES = TYPES.keys() - {"F32", "F16", "BF16", "Q8_0", "Q4_K", "Q6_K"}
MARKS = {
    "backend": "runs on each backend",
    "rare_type": "runs on each backend, and has one of the less used weight types as a parameter",
    "single_kernel": "runs on each backend, and takes `arena` to launch kernels by themselves",
    "any_width": "is worth running at each sub-group width, as a test of single kernels always is",
    "adaptive_drafts": "lets the clock choose the length of drafts",
}

os.environ["STRATA_CPU_SHARE"] = "0"  # only that gives the same bits every time; the tests of the share set their own


def is_present(name):
    try:
        plugin, device = choose_device(name)
        plugin.toolchain(device.architecture, device.subgroup_widths[0])
    except BackendError:
        return False
    return True


@cache
def targets():
    return os.environ.get("STRATA_TEST_BACKENDS", "").split() or [name for name in plugin_names() if is_present(name)]


def pytest_generate_tests(metafunc):
    if "backend_name" in metafunc.fixturenames:
        if not targets():
            pytest.fail("no backend is usable: see `strata doctor`")
        metafunc.parametrize("backend_name", targets(), indirect=True)


def pytest_configure(config):
    for name, meaning in MARKS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_itemcollected(item):
    if "backend_name" not in item.fixturenames:
        return
    item.add_marker("backend")
    if any(str(getattr(value, "name", value)) in RARE_TYPES for value in item.callspec.params.values()):
        item.add_marker("rare_type")
    if "arena" in item.fixturenames:
        item.add_marker("single_kernel")
        item.add_marker("any_width")


def pytest_report_header():
    return f"backends: {' '.join(targets())}"


@pytest.fixture(autouse=True)
def long_drafts(request, monkeypatch):
    """Lets every draft be as long as can be. Otherwise what a test covers would depend on the clock."""
    if not request.node.get_closest_marker("adaptive_drafts"):
        monkeypatch.setattr(DraftPolicy, "limit", lambda *_: MAX_DRAFT_TOKENS)


@pytest.fixture
def backend_name(request, monkeypatch):
    name, _, width = request.param.partition(":")
    if width:
        monkeypatch.setenv("STRATA_SUBGROUP", width)
    if name == "sycl":  # the processor's table turns them off, but here it stands in for a GPU
        monkeypatch.setenv("STRATA_GRAPHS", "1")
    return name


@pytest.fixture
def backend(backend_name):
    # With the self-check on, a broken fast kernel would be replaced, and pass.
    with open_backend(backend_name, overrides={"SELF_CHECK": 0}) as opened:
        yield opened


@pytest.fixture
def tiles(backend_name, monkeypatch):
    """Turns the tiles on, portable if need be. It comes before `backend` or `arena` in a test's arguments."""
    if not any(found.operation is Gemm for found in load_plugin(backend_name).implementations):
        pytest.skip("tiles are for GPUs")
    monkeypatch.setenv("STRATA_MATRIX_TILES", "1")


@pytest.fixture
def arena(backend):
    made = Arena(backend)
    yield made
    made.check_guards()


@pytest.fixture
def settings(monkeypatch):
    """Sets STRATA_ variables for the rest of the test."""

    def apply(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"STRATA_{name}", str(value))

    return apply


@pytest.fixture
def command(capsys):
    """Runs `strata`, checks its exit status, and returns what it printed."""

    def run(*words, status=0):
        capsys.readouterr()
        returned, captured = main(list(map(str, words))), capsys.readouterr()
        assert returned == status, captured.err
        return captured

    return run


@pytest.fixture
def refusal(capsys):
    """Runs `strata`, which must fail with one line and nothing else, and returns that line."""

    def run(*words):
        capsys.readouterr()
        assert main(list(map(str, words))) in (1, 2)
        out, err = capsys.readouterr()
        assert out == "" and re.fullmatch(r"strata: error: .+\n", err), err
        return err

    return run
