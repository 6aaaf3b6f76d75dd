"""A pytest plugin that shows a Hopper GPU as the card named by STRATA_TEST_CARD. `.ci/older-cards` loads it.

The device takes that card's name, and so its table. Kernels take its `__CUDA_ARCH__`, and are assembled for sm_90.
A run fails unless kernels were launched, and each library that launched one reports that `__CUDA_ARCH__` from the GPU.
"""

import ctypes
import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from strata_core.runtime.builder import BINDING, Builder
from strata_cuda import compiler, plugin, probe

HOPPER = "sm_90"
HEADER = Path(__file__).with_suffix(".h")
# KiB of shared memory for an SM and for a block, from the table of compute capabilities in CUDA's programming guide.
CARDS = {"sm_75": (64, 64), "sm_86": (100, 99), "sm_89": (100, 99)}
TILE_KIB = 40  # about what a prefill tile takes

_libraries = []  # a row for each library that launched a kernel in some process: launches, __CUDA_ARCH__, occupancy


@cache
def toolchain(card):
    usual = compiler.toolchain(HOPPER, probe.driver_version())
    capability, (sm_kib, block_kib) = card.removeprefix("sm_"), CARDS[card]
    limits = [f"-DOLDER_CAPABILITY={capability}", f"-DOLDER_SM_KIB={sm_kib}", f"-DOLDER_BLOCK_KIB={block_kib}"]
    added = [*limits, "-include", str(HEADER)]
    return replace(
        usual,
        target=f"cuda-{card}-on-{HOPPER}",
        identity=usual.identity + HEADER.read_text(),
        compile=[*(word.replace("arch=compute_90", f"arch=compute_{capability}") for word in usual.compile), *added],
        host_compile=[*usual.host_compile, *added],
    )


def launches(path):
    count = ctypes.CDLL(str(path)).older_card_launches
    count.restype = ctypes.c_long
    return count()


def _card():
    return os.environ["STRATA_TEST_CARD"]


def show_as(card):
    devices = plugin.devices()
    if others := [device.name for device in devices if device.architecture != HOPPER]:
        raise pytest.UsageError(f"{others[0]} is not {HOPPER}: hide it with CUDA_VISIBLE_DEVICES")
    plugin.devices = lambda: [replace(device, architecture=card) for device in devices]
    plugin.toolchain = lambda architecture, _: toolchain(architecture)


def pytest_configure():
    show_as(_card())


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _libraries.extend(getattr(node, "workeroutput", {}).get("older_card", []))


def _is_proved():
    return {architecture for _, architecture, _ in _libraries} == {int(_card().removeprefix("sm_")) * 10}


def pytest_sessionfinish(session):
    mapped = Path("/proc/self/maps").read_text()
    for path in Builder(toolchain(_card())).folder.glob("*.so"):
        if not path.name.startswith(BINDING) and str(path.resolve()) in mapped and (count := launches(path)):
            library = ctypes.CDLL(str(path))
            _libraries.append((count, library.older_card_architecture(), library.older_card_occupancy(TILE_KIB)))
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["older_card"] = _libraries
    elif not _is_proved():
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    counts, architectures, occupancies = ([row[column] for row in _libraries] for column in range(3))
    terminalreporter.write_line(
        f"{_card()}'s code {'ran' if _is_proved() else 'DID NOT RUN'}: {sum(counts)} launches, none overlapped; "
        f"__CUDA_ARCH__ on the GPU {sorted(set(architectures))}; "
        f"blocks of {TILE_KIB} KiB for an SM {sorted(set(occupancies))}"
    )
