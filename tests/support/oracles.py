"""What is optional for a developer is required where STRATA_TEST_TOOLCHAINS names it: see docs/hardware.md."""

import fcntl
import importlib
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


def is_required(name):
    return name in os.environ.get("STRATA_TEST_TOOLCHAINS", "").split()


def import_oracle(name):
    return importlib.import_module(name) if is_required("torch") else pytest.importorskip(name)


def llama_source():
    """The folder that holds llama.cpp's converter."""
    llama = os.environ.get("STRATA_TEST_LLAMA")
    if not (llama and find_spec("transformers")):
        (pytest.fail if is_required("llama") else pytest.skip)("it needs Transformers, and .ci/install-llama")
    return Path(llama)


def converted_models(tmp_path_factory):
    """The folder that make_oracles.py fills, once for all the workers of a run."""
    llama = llama_source()
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "converted"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            subprocess.run([sys.executable, Path(__file__).with_name("make_oracles.py"), llama, folder], check=True)
            (folder / "done").touch()
    return folder
