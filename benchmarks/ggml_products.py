"""Times ggml's products and attention through its C interface."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_F32, _F16, _I32 = 0, 1, 26
Timed = AbstractContextManager[Callable[[], object]]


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
        """Pointers and integers both travel in 64-bit registers."""
        function = getattr(self._library, f"ggml_{name}")
        function.restype = ctypes.c_int64
        return int(function(*(ctypes.c_int64(given) if isinstance(given, int) else given for given in arguments)))

    @contextmanager
    def _graph(
        self, arena: int, outputs: list[int], contents: dict[int, NDArray[Any]]
    ) -> Iterator[Callable[[], object]]:
        """Yields a call that computes the outputs, once the tensors of `contents` have been filled."""
        graph = self._call("new_graph", arena)
        for output in outputs:
            self._call("build_forward_expand", graph, output)
        buffer = self._call("backend_alloc_ctx_tensors", arena, self._backend)
        for tensor, array in contents.items():
            self._call("backend_tensor_set", tensor, array.ctypes.data, 0, array.nbytes)
        yield lambda: self._call("backend_graph_compute", self._backend, graph)
        self._call("backend_buffer_free", buffer)
        self._call("free", arena)

    def products(self, type_id: int, blocks: NDArray[np.uint8], x: NDArray[np.float32], copies: int) -> Timed:
        """Multiplies x [tokens, inputs, columns] by each copy of blocks [experts, rows, bytes]. One expert is dense."""
        (experts, rows, _), (tokens, inputs, columns) = blocks.shape, x.shape
        arena, contents, outputs = self._call("init", _Arena(1 << 24, None, True)), {}, []

        def tensor(kind: int, array: NDArray[Any], *shape: int) -> int:
            contents[made := self._call("new_tensor_3d", arena, kind, *shape)] = array
            return made

        ids = tensor(_I32, np.tile(np.arange(experts, dtype=np.int32), tokens), experts, tokens, 1)
        for _ in range(copies):
            weights = tensor(type_id, blocks, columns, rows, experts)
            if experts == 1:
                outputs.append(self._call("mul_mat", arena, weights, tensor(_F32, x, columns, tokens, 1)))
            else:
                outputs.append(self._call("mul_mat_id", arena, weights, tensor(_F32, x, columns, inputs, tokens), ids))
        return self._graph(arena, outputs, contents)

    def attention(self, queries: NDArray[np.float32], kv: NDArray[np.float16], layers: int, is_flash: bool) -> Timed:
        """Runs llama.cpp's nodes for queries [tokens, heads, size] on each copy of kv [2, kv_heads, depth, size]."""
        (tokens, _, size), depth = queries.shape, kv.shape[2]
        arena, contents, outputs = self._call("init", _Arena(1 << 24, None, True)), {}, []

        def tensor(array: NDArray[Any]) -> int:
            made = self._call("new_tensor_3d", arena, _F16 if array.dtype == np.float16 else _F32, *array.shape[::-1])
            contents[made] = np.ascontiguousarray(array)
            return made

        hidden = np.full((1, tokens, depth), -np.inf, np.float16 if is_flash else np.float32)
        q, mask = tensor(queries.swapaxes(0, 1)), tensor(np.triu(hidden, depth - tokens + 1))
        scale, zero = ctypes.c_float(size**-0.5), ctypes.c_float(0)
        for _ in range(layers):
            if is_flash:
                outputs.append(self._call("flash_attn_ext", arena, q, *map(tensor, kv), mask, scale, zero, zero))
            else:
                scores = self._call("mul_mat", arena, tensor(kv[0]), q)
                weights = self._call("soft_max_ext_inplace", arena, scores, mask, scale, zero)
                outputs.append(self._call("mul_mat", arena, tensor(kv[1].swapaxes(1, 2)), weights))
        return self._graph(arena, outputs, contents)
