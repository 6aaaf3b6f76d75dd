"""Device buffers of exact size, between guards of NaN: a stray read poisons a result, and a stray write is seen."""

import numpy as np

from strata_core import ops
from strata_core.ops.tensor import NULL, Tensor
from strata_core.util.sizes import round_up
from support import sanitizers

GUARD = 256
POISON = 0xFF  # NaN as float16, bfloat16 or float32


class Arena:
    def __init__(self, backend):
        self.backend = backend
        self._buffers = []

    def put(self, array, dtype=None):
        array = np.ascontiguousarray(array, dtype)
        whole = np.full(2 * GUARD + round_up(array.nbytes, 16), POISON, np.uint8)
        whole[GUARD : GUARD + array.nbytes] = array.view(np.uint8).ravel()
        address = self.backend.memory.place(whole, "a test").address + GUARD
        self._buffers.append(tensor := Tensor.at(address, array.shape, array.dtype))
        for start in (address - GUARD, address + array.nbytes):
            sanitizers.forbid(start, GUARD)  # ASan then sees even a stray read whose value is thrown away
        return tensor

    def empty(self, *shape, dtype=np.float32):
        return self.put(np.full(np.prod(shape) * np.dtype(dtype).itemsize, POISON, np.uint8).view(dtype).reshape(shape))

    def batch(self, position):
        """One sequence, in slot 0."""
        return ops.Batch(self.put([position, 0, 0, 0], np.int32))

    def get(self, tensor):
        return self.backend.memory.download(tensor)

    def activations(self, rows, width):
        blocks = -(-width // ops.ACTIVATION_BLOCK)
        packed = self.empty(rows, blocks * ops.PACKED_BLOCK_BYTES, dtype=np.uint8)
        return ops.Activations(self.empty(rows, blocks * ops.ACTIVATION_BLOCK), packed, width)

    def rounded_activations(self, rows, width):
        rounded = self.empty(rows, round_up(width, ops.ACTIVATION_BLOCK), dtype=np.uint16)
        return ops.Activations(NULL, NULL, width, rounded, for_gemm=True)

    def values(self, activations):
        values = self.get(activations.values)
        assert not values[:, activations.width :].any(), "padding must be zero"
        return values[:, : activations.width]

    def run(self, *operations, gemv=None):
        self.backend.record(operations, gemv).run()

    def check_guards(self):
        for tensor in self._buffers:
            for start in (tensor.address - GUARD, tensor.address + tensor.nbytes):
                sanitizers.allow(start, GUARD)
                guard = self.backend.memory.download(Tensor.at(start, (GUARD,)))
                assert (guard == POISON).all(), f"a write strayed outside a buffer of shape {tensor.shape}"


def relative_error(actual, expected):
    """The worst row's; NaN, which passes no comparison, if anything is."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    norms = np.linalg.norm(expected, axis=-1)
    return np.max(np.linalg.norm(actual - expected, axis=-1) / np.where(norms == 0, 1e-300, norms))


def exactly_quantisable(rng, *shape):
    """Activations that lose nothing in 8 bits, so that a product can be held to float32's own precision."""
    padded = round_up(shape[-1], 32)
    codes = rng.integers(-127, 128, (*shape[:-1], padded // 32, 32))
    codes[..., 0] = 127
    scales = 2.0 ** rng.integers(-8, -4, (*codes.shape[:-1], 1))
    return (rng.permuted(codes, axis=-1) * scales).reshape(*shape[:-1], padded)[..., : shape[-1]].astype(np.float32)
