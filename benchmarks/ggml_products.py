"""Times ggml's GEMVs through its C interface."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_F32, _I32 = 0, 26


class _Arena(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class Ggml:
    def __init__(self, libraries: Path, backend: str) -> None:
        ctypes.CDLL(str(libraries / "libggml-base.so"), ctypes.RTLD_GLOBAL)
        self._library = ctypes.CDLL(str(libraries / f"libggml-{backend}.so"))
        self._backend = self._call(f"backend_{backend}_init", 0)
        if backend == "cpu":
            self._call("backend_cpu_set_n_threads", self._backend, int(os.environ["STRATA_THREADS"]))

    def _call(self, name: str, *arguments: Any) -> int:
        """Every argument that is used here, pointer or integer, travels in a 64-bit register."""
        function = getattr(self._library, f"ggml_{name}")
        function.restype = ctypes.c_int64
        return int(function(*(ctypes.c_int64(given) if isinstance(given, int) else given for given in arguments)))

    @contextmanager
    def products(
        self, type_id: int, blocks: NDArray[np.uint8], x: NDArray[np.float32], copies: int
    ) -> Iterator[Callable[[], object]]:
        """Yields a call that multiplies by each copy of blocks [experts, rows, bytes]. One expert means dense."""
        (experts, rows, _), (inputs, columns) = blocks.shape, x.shape
        arena = self._call("init", _Arena(1 << 24, None, True))
        graph, contents = self._call("new_graph", arena), []

        def tensor(kind: int, array: NDArray[Any], *shape: int) -> int:
            contents.append((made := self._call("new_tensor_3d", arena, kind, *shape), array))
            return made

        ids = tensor(_I32, np.arange(experts, dtype=np.int32), experts, 1, 1)
        for _ in range(copies):
            operands = tensor(type_id, blocks, columns, rows, experts), tensor(_F32, x, columns, inputs, 1)
            product = self._call(
                *(("mul_mat", arena, *operands) if experts == 1 else ("mul_mat_id", arena, *operands, ids))
            )
            self._call("build_forward_expand", graph, product)
        buffer = self._call("backend_alloc_ctx_tensors", arena, self._backend)
        for made, array in contents:
            self._call("backend_tensor_set", made, array.ctypes.data, 0, array.nbytes)
        yield lambda: self._call("backend_graph_compute", self._backend, graph)
        self._call("backend_buffer_free", buffer)
        self._call("free", arena)
