"""PyTorch, CuPy and dpctl behind the few words that the tests need."""

import numpy as np
import pytest

from strata_core.runtime.registry import choose_device
from support.oracles import import_oracle

_CYCLES_A_SECOND = 2e9


class PyTorch:
    def __init__(self, backend):
        self._torch = torch = import_oracle("torch")
        self._device = {"cpu": "cpu", "cuda": "cuda", "rocm": "cuda", "sycl": "xpu"}.get(backend)
        if self._device is None or not getattr(torch, self._device).is_available():
            pytest.skip(f"this PyTorch has no device for {backend}")
        self.kind, self.has_streams = torch.Tensor, self._device == "cuda"

    def put(self, array, dtype=None):
        return self._torch.tensor(array).to(dtype=dtype and getattr(self._torch, dtype)).to(self._device)

    def get(self, array):
        assert array.device.type == self._device
        return array.cpu().numpy()

    def new_stream(self):
        self._torch.cuda.synchronize()
        return _PyTorchStream(self._torch)

    def keep_busy(self, seconds):
        self._torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))

    def is_busy(self, stream):
        return not stream.own.query()


class _PyTorchStream:
    def __init__(self, torch):
        self.own = torch.cuda.Stream()
        self._context = torch.cuda.stream(self.own)

    def __enter__(self):
        self._context.__enter__()
        return self

    def __exit__(self, *exception):
        self._context.__exit__(*exception)


class CuPy:
    has_streams = True
    _SPIN = 'extern "C" __global__ void spin(long long n) { for (auto end = clock64() + n; clock64() < end;); }'

    def __init__(self):
        self._cupy = pytest.importorskip("cupy")
        self.kind, self._spin = self._cupy.ndarray, self._cupy.RawKernel(self._SPIN, "spin")

    def put(self, array, dtype=None):
        if dtype == "bfloat16":
            dtype = pytest.importorskip("ml_dtypes").bfloat16
        return self._cupy.asarray(array.astype(dtype or array.dtype))

    def get(self, array):
        return array.get()

    def new_stream(self):
        self._cupy.cuda.Device().synchronize()
        return self._cupy.cuda.Stream(non_blocking=True)

    def keep_busy(self, seconds):
        self._spin((1,), (1,), (np.int64(seconds * _CYCLES_A_SECOND),))

    def is_busy(self, stream):
        return not stream.done


class Dpctl:
    has_streams = False

    def __init__(self):
        from strata_sycl.probe import sycl_devices

        self._device = sycl_devices()[choose_device("sycl")[1].index]
        self._tensor = pytest.importorskip("dpctl.tensor")
        self.kind = self._tensor.usm_ndarray

    def put(self, array, dtype=None):
        if dtype == "bfloat16":
            pytest.skip("dpctl has no bfloat16")
        return self._tensor.asarray(array.astype(dtype or array.dtype), device=self._device)

    def get(self, array):
        return self._tensor.asnumpy(array)


def open_library(which, backend):
    """`which` is "torch", or "native" for the library that goes with the backend's vendor."""
    if which == "torch":
        return PyTorch(backend)
    if backend not in ("cuda", "rocm", "sycl"):
        pytest.skip(f"{backend} has no library of its own")
    return Dpctl() if backend == "sycl" else CuPy()
