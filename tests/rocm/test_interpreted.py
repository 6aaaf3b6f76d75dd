"""Runs the unmodified plugin, binding and gfx1151 kernels on the stand-in runtime, in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from strata_core.runtime.builder import BINDING, UNTYPED, Builder

TESTS = Path(__file__).parents[1]

# A file, and the tests of it that are worth their time at the interpreter's speed.
PARTS = {
    "rocm/on_stand_in.py": "",
    "conformance/test_products.py": "Q4_K or (ragged and (Q6_K or Q8_0 or IQ2_XS or rocm-F16))",
    "conformance/test_extremes.py": "rewritten",
    "conformance/test_rows.py": "not 513",
    "conformance/test_attention.py": "first or odd or interleaved or (tiled and one)",
    "conformance/test_tiles.py": "ragged and (Q4_K or Q6_K or Q8_0)",
}


@pytest.mark.parametrize("part", PARTS)
def test_on_the_interpreter(toolchain, part):
    Builder(toolchain).build([BINDING, UNTYPED, "Q4_K"])
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    settings = {"STRATA_TEST_BACKENDS": "rocm", "STRATA_SELF_CHECK": "0"}  # or a broken product would be replaced
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "rocm.stand_in", "-qx", "--tb=short", TESTS / part, "-k", PARTS[part]],
        env={**os.environ, "PYTHONPATH": path, **settings},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout
