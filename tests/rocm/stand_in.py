"""A HIP runtime whose one device is the interpreter, as a pytest plugin. All of the backend but its probe runs on it:

    PYTHONPATH=tests STRATA_TEST_BACKENDS=rocm pytest -p rocm.stand_in tests/conformance

It takes the real library's name in the process, so it needs a process of its own.
Queued work runs only when the host waits for it, so a missing wait gives a wrong result.
"""

import atexit
import ctypes
import itertools
import subprocess
import tempfile
import time
import traceback
from collections import Counter, deque
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from strata_core.runtime.interface import Device
from strata_rocm import plugin, probe

from .code_object import CodeObject
from .gfx11.machine import Machine, unset_bytes

DEVICE = Device(0, "interpreted gfx1151", "gfx1151", unified_memory=False, subgroup_widths=(32, 64))
TOTAL_BYTES = 4 << 30

INVALID_VALUE, OUT_OF_MEMORY, UNKNOWN = 1, 2, 999
MAPPED, COHERENT, COPY_DEFAULT, DISABLE_TIMING = 2, 0x40000000, 4, 2
Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_size_t), ctypes.c_int)


def host_bytes(address, nbytes):
    return np.frombuffer((ctypes.c_uint8 * nbytes).from_address(address), np.uint8)


def give(address, value):
    ctypes.c_size_t.from_address(address).value = value


class Runtime:
    """Methods have the names and arguments of stand_in.cpp's calls, and return an error or nothing."""

    def __init__(self):
        self.calls, self.last_error, self.may_register = Counter(), 0, True
        self.allocations, self.pinned, self.registered, self.graphs, self.events = {}, set(), {}, {}, {}
        self._machine, self._handles = Machine(), itertools.count(1)
        self._libraries, self._kernels, self._streams, self._captures = set(), {}, {}, {}

    def call(self, name, arguments, count):
        self.calls[name.decode()] += 1
        try:
            status = getattr(self, name.decode())(*arguments[:count]) or 0
        except BaseException:  # it cannot pass through C++
            traceback.print_exc()
            status = UNKNOWN
        if status and name != b"hipGetLastError":
            self.last_error = status
        return status

    def _new(self, table, out, value):
        handle = next(self._handles)
        table[handle] = value
        give(out, handle)

    def _enqueue(self, stream, *work):
        self._captures.get(stream, self._streams[stream]).extend(work)

    def register_kernel(self, library, stub, name):
        self._kernels[stub] = ctypes.string_at(name).decode()
        if (path := ctypes.string_at(library).decode()) not in self._libraries:
            self._libraries.add(path)
            self._machine.load(CodeObject(path))

    def hipGetLastError(self):
        status, self.last_error = self.last_error, 0
        return status

    def hipSetDevice(self, device):
        return device != DEVICE.index and INVALID_VALUE

    def hipStreamCreateWithFlags(self, out, flags):
        self._new(self._streams, out, deque())

    def hipStreamDestroy(self, stream):
        del self._streams[stream]

    def hipStreamSynchronize(self, stream):
        if stream in self._captures:
            return INVALID_VALUE
        while self._streams[stream]:
            self._streams[stream].popleft()()

    def hipEventCreateWithFlags(self, out, flags):
        self._new(self.events, out, SimpleNamespace(is_timed=not flags & DISABLE_TIMING, time=None))

    def hipEventRecord(self, handle, stream):
        event = self.events[handle]
        event.queued = self._streams[stream]
        self._enqueue(stream, lambda: setattr(event, "time", time.perf_counter()))

    def hipStreamWaitEvent(self, stream, handle):
        def run_the_other_stream_that_far(event):
            while event.time is None:
                event.queued.popleft()()

        self._enqueue(stream, partial(run_the_other_stream_that_far, self.events[handle]))

    def hipEventElapsedTime(self, out, *handles):
        first, second = events = [self.events[handle] for handle in handles]
        if not all(event.is_timed and event.time for event in events):
            return INVALID_VALUE
        ctypes.c_float.from_address(out).value = 1e3 * (second.time - first.time)

    def hipEventDestroy(self, handle):
        del self.events[handle]

    def hipMalloc(self, out, nbytes):
        if sum(self.allocations.values()) + nbytes > TOTAL_BYTES:
            return OUT_OF_MEMORY
        address = self._machine.place(unset_bytes(nbytes))
        self.allocations[address] = nbytes
        give(out, address)

    def hipFree(self, address):
        del self.allocations[address]
        self._machine.memory.unmap(address)

    def hipHostMalloc(self, out, nbytes, flags):
        if flags != MAPPED | COHERENT:
            return INVALID_VALUE
        array = unset_bytes(nbytes)
        self.pinned.add(array.ctypes.data)
        self._machine.memory.map(array.ctypes.data, array)
        give(out, array.ctypes.data)

    def hipHostFree(self, address):
        self.pinned.remove(address)
        self._machine.memory.unmap(address)

    def hipMemGetInfo(self, free, total):
        give(free, TOTAL_BYTES - sum(self.allocations.values()))
        give(total, TOTAL_BYTES)

    def hipHostRegister(self, address, nbytes, flags):
        """The device sees it at another address, read-only, and as far as the end of its last page."""
        if not self.may_register or not flags & MAPPED or address in self.registered:
            return INVALID_VALUE
        array = host_bytes(address, nbytes + -(address + nbytes) % 4096)
        array.flags.writeable = False
        self.registered[address] = self._machine.place(array)

    def hipHostGetDevicePointer(self, out, address, flags):
        give(out, self.registered[address])

    def hipHostUnregister(self, address):
        self._machine.memory.unmap(self.registered.pop(address))

    def _bytes(self, address, nbytes):
        memory = self._machine.memory
        return host_bytes(address, nbytes) if memory.find(address, 0) is None else memory.span(address, nbytes)

    def hipMemcpyAsync(self, target, source, nbytes, kind, stream):
        if kind != COPY_DEFAULT:
            return INVALID_VALUE
        self._enqueue(stream, partial(np.copyto, self._bytes(target, nbytes), self._bytes(source, nbytes)))

    def hipLaunchKernel(self, stub, blocks_x, blocks_y, threads, argument, local_bytes, stream):
        name = self._kernels[stub]
        copied = ctypes.string_at(argument, self._machine.argument_bytes(name))
        self._enqueue(stream, partial(self._machine.launch, name, (blocks_x, blocks_y), threads, local_bytes, copied))

    def hipStreamBeginCapture(self, stream):
        self._captures[stream] = []

    def hipStreamEndCapture(self, stream, out):
        self._new(self.graphs, out, self._captures.pop(stream))

    def hipGraphInstantiate(self, out, graph):
        self._new(self.graphs, out, self.graphs[graph])

    def hipGraphLaunch(self, executable, stream):
        self._enqueue(stream, *self.graphs[executable])

    def hipGraphDestroy(self, graph):
        del self.graphs[graph]

    hipGraphExecDestroy = hipGraphDestroy


RUNTIME = Runtime()
_CALLBACK = Callback(RUNTIME.call)


def pytest_configure():
    """Once a library of the real one's name is loaded, the loader gives it to all that ask for that name."""
    toolchain = plugin.toolchain(DEVICE.architecture, 32)
    name = next(flag.removeprefix("-l:") for flag in toolchain.link if flag.startswith("-l:"))
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cpp"), Path(folder, name)
        command = [*toolchain.host_compile, "-shared", "-fPIC", f"-Wl,-soname,{name}", source, "-o", library]
        subprocess.run(command, check=True)
        hook = ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "stand_in")
    hook.value = ctypes.cast(_CALLBACK, ctypes.c_void_p).value
    atexit.register(setattr, hook, "value", None)  # queues that outlive Python must not call into it
    probe.devices = lambda: [DEVICE]


@pytest.fixture
def hip():
    return RUNTIME
