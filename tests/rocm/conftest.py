"""Tests that compile skip without the toolchain of .ci/install-rocm, unless STRATA_TEST_TOOLCHAINS lists rocm."""

import os

import pytest

from strata_core.util.errors import BackendError
from strata_rocm import plugin


@pytest.fixture(scope="session")
def toolchain():
    try:
        return plugin.toolchain("gfx1151", 32)
    except BackendError as error:
        if "rocm" in os.environ.get("STRATA_TEST_TOOLCHAINS", "").split():
            raise
        pytest.skip(str(error))
