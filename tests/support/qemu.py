"""The CPU plugin's kernels, cross-compiled for aarch64 and run by qemu, as a plugin that the kernels' tests can use.

Python stays on the host. It shares one mapping with qemu_runner.cpp, at the same address in both processes, so an
operation's packed arguments are passed as they are.
"""

import ctypes
import mmap
import os
import platform
import subprocess
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest import mock

from strata_core.ops import layout
from strata_core.runtime.builder import COMMON, UNTYPED, Builder
from strata_core.runtime.interface import Plugin
from strata_core.util.sizes import MIB, round_up
from strata_cpu import CpuPlugin, instruction_flags, plugin

COMPILER = "aarch64-linux-gnu-g++"
QEMU = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"
THREADS = 3
SHARED_BYTES = 512 * MIB
SHARED_ADDRESS = 0x2000_0000_0000  # far from where Linux or qemu puts anything


@cache
def shared_memory():
    """Returns the file descriptor and the address of the mapping."""
    file = os.memfd_create("strata-qemu")
    os.ftruncate(file, SHARED_BYTES)
    map_file = ctypes.CDLL(None).mmap
    map_file.restype, map_file.argtypes = ctypes.c_size_t, [*[ctypes.c_size_t] * 2, *[ctypes.c_int] * 3, ctypes.c_long]
    address = map_file(SHARED_ADDRESS, SHARED_BYTES, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file, 0)
    assert address == SHARED_ADDRESS
    return file, address


@cache
def runner_folder():
    """Returns a temporary folder that holds the compiled runner."""
    folder = tempfile.TemporaryDirectory(prefix="strata-qemu-")
    Path(folder.name, "operations.h").write_text(layout.header())
    includes = [f"-I{path}" for path in (folder.name, plugin.toolchain(platform.machine(), 32).folder, COMMON)]
    source = Path(__file__).with_name("qemu_runner.cpp")
    subprocess.run([COMPILER, "-std=c++17", "-pthread", *includes, source, "-o", f"{folder.name}/runner"], check=True)
    return folder


class SharedRuntime:
    """A bump allocator over the whole mapping, so only one may be in use at a time."""

    def __init__(self):
        _, self._next = shared_memory()
        self._end = self._next + SHARED_BYTES

    def allocate(self, nbytes, pinned):
        address, self._next = self._next, self._next + round_up(nbytes, 64)
        assert self._next <= self._end
        return address

    def free_bytes(self):
        return self._end - self._next

    def register_host(self, address, nbytes):
        """Copies the bytes to the end of the mapping. In the runner, the next page cannot be read."""
        self.copy(self._end - nbytes, address, nbytes)
        return self._end - nbytes

    def copy(self, target, source, nbytes):
        ctypes.memmove(target, source, nbytes)

    def free(self, *_):
        pass

    unregister_host = synchronise = free


class QemuPlugin(Plugin):
    """Builds as the CPU plugin does where /proc/cpuinfo has `features`, and runs that on qemu's `model` of a CPU."""

    name = "cpu"
    interface_version = 2

    def __init__(self, model, features):
        with mock.patch.dict(os.environ, CXX=COMPILER):
            toolchain = CpuPlugin(instruction_flags("aarch64", features)).toolchain(platform.machine(), 32)
        self.builder = Builder(replace(toolchain, target="cpu-aarch64"))
        self.implementations = [replace(found, python=partial(self._run, found)) for found in plugin.implementations]
        self._model, self._runner = model, None

    def devices(self):
        return plugin.devices()

    def runtime(self, module, device, settings):
        return SharedRuntime()

    def _start(self):
        file, address = shared_memory()
        arguments = map(str, (file, address, SHARED_BYTES, THREADS))
        command = [*QEMU, "-cpu", self._model, f"{runner_folder().name}/runner", *arguments]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[file])

    def _run(self, implementation, operation):
        unit = operation.type.name if hasattr(operation, "type") else UNTYPED
        self.builder.build([unit])
        if self._runner is None or self._runner.returncode is not None:  # one test's crash must not fail the rest
            self._runner = self._start()
        arguments = layout.pack(operation)
        lines = self.builder.path(unit), type(operation).__name__, implementation.name, len(arguments)
        self._runner.stdin.write("".join(f"{line}\n" for line in lines).encode() + arguments)
        self._runner.stdin.flush()
        assert self._runner.stdout.read(1), f"{type(operation).__name__} ended qemu with status {self._runner.wait()}"
