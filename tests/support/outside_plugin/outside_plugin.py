"""A whole backend in Python, with just enough for `strata.Linear` on F32 weights."""

import ctypes
from functools import partial

import numpy as np

from strata_core.runtime.interface import Device, Implementation, Plugin, ops

calls = []  # the name of each product that has run
broken = set()  # the names of those that give wrong results
buffers = {}  # what is allocated, by address


class HostRuntime:
    def allocate(self, nbytes, pinned):
        buffer = ctypes.create_string_buffer(nbytes + 15)
        address = (ctypes.addressof(buffer) + 15) & ~15
        buffers[address] = buffer
        return address

    def free(self, address, pinned):
        del buffers[address]

    def free_bytes(self):
        return 1 << 30

    def register_host(self, address, nbytes):
        return address

    def unregister_host(self, address):
        pass

    def copy(self, target, source, nbytes):
        ctypes.memmove(target, source, nbytes)

    def synchronise(self):
        pass


def floats(tensor, rows, columns):
    return np.ctypeslib.as_array((ctypes.c_float * columns * rows).from_address(tensor.address))


def values(activations, rows):
    padding = -activations.width % ops.ACTIVATION_BLOCK
    return floats(activations.values, rows, activations.width + padding)[:, : activations.width]


def activate(call):
    values(call.out, call.rows)[:] = floats(call.source, call.rows, call.out.width)


def activate_refusal(call):
    return None if call.activation == ops.Activation.NONE else f"it has no {call.activation.name}"


def product(name, precision, call):
    calls.append(name)
    weights = np.vstack([floats(matrix.base, matrix.rows, call.input.width) for matrix in call.matrices if matrix.rows])
    y = values(call.input, call.tokens).astype(precision) @ weights.T
    floats(call.out, call.tokens, call.out_stride)[:, : len(weights)] = np.roll(y, int(name in broken), axis=1)


def product_refusal(call):
    return None if call.type.name == "F32" and not call.groups.words else f"it takes dense F32, not {call.type.name}"


class OutsidePlugin(Plugin):
    name = "outside"
    interface_version = 2
    implementations = (
        Implementation(ops.Activate, "copy", activate_refusal, activate),
        Implementation(ops.Gemv, "fast", product_refusal, partial(product, "fast", np.float32)),
        Implementation(ops.Gemv, "portable", product_refusal, partial(product, "portable", np.float64)),
    )

    def devices(self):
        return [Device(0, "NumPy", "numpy", unified_memory=True, is_gpu=False)]

    def runtime(self, module, device, settings):
        return HostRuntime()


plugin = OutsidePlugin()
