"""Time one layer's attention on the CPU at the end of a long context, beside both of ggml's kinds, with float16 KV.

Decode goes through the KV caches of many layers, so that it reads them from memory, as it does in a model.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from figures import print_heading, print_row
from ggml_products import Ggml
from numpy.typing import NDArray
from products import ROTATED_BYTES, median_seconds

from strata_core import ops
from strata_core.ops.composite import Attention, attention_partials
from strata_core.runtime.backend import Backend
from strata_core.runtime.lowering import lower
from strata_core.runtime.paged_kv import paged_kv
from strata_core.runtime.registry import open_backend
from strata_cpu.probe import usable_cores

SHAPES = {"Granite": (16, 8, 64), "Qwen3-30B-A3B": (32, 4, 128)}  # heads, KV heads, and their size
CHUNK = 512  # llama.cpp's default


@contextmanager
def our_attention(
    backend: Backend, queries: NDArray[np.float32], kv: NDArray[np.float16], layers: int
) -> Iterator[Callable[[], object]]:
    (tokens, heads, size), (_, kv_heads, depth, _), memory = queries.shape, kv.shape, backend.memory
    with memory.temporary():
        qkv = memory.place(np.pad(queries, [(0, 0), (0, 2 * kv_heads), (0, 0)]), "input")
        batch, out = (
            ops.Batch(memory.place(np.array([depth - tokens, 0, 0, tokens], np.int32), "input")),
            memory.activations(tokens, heads * size, "output"),
        )
        scratch = memory.empty((attention_partials(tokens, False), heads, size + 4), np.float32, "scratch")
        operations: list[ops.Operation] = []
        for _ in range(layers):
            cache = paged_kv(partial(memory.place, purpose="KV cache"), kv)
            attend = ops.DecodeAttention(qkv, cache, batch, scratch, out, size**-0.5, 0, tokens, heads)
            operations += lower(backend, Attention(attend, None, False, tokens > 1))
        yield backend.record(operations).run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-libraries", type=Path, required=True, help="the folder of libggml-base.so")
    parser.add_argument("--depth", type=int, default=8192, help="positions in the context")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ.setdefault("STRATA_THREADS", str(usable_cores()))
    ggml, rng = Ggml(arguments.llama_libraries, "cpu"), np.random.default_rng(0)
    print_heading("Milliseconds", "Tokens", "Strata Core", "ggml, flash", "ggml, plain", "Ratio")
    with open_backend("cpu") as backend:
        for name, (heads, kv_heads, size) in SHAPES.items():
            kv = rng.standard_normal((2, kv_heads, arguments.depth, size)).astype(np.float16)
            for tokens, layers in ((CHUNK, 1), (1, max(1, ROTATED_BYTES // kv.nbytes))):
                given = rng.standard_normal((tokens, heads, size), np.float32), kv, layers
                arms = our_attention(backend, *given), ggml.attention(*given, True), ggml.attention(*given, False)
                with ExitStack() as stack:
                    times = median_seconds(*map(stack.enter_context, arms), rounds=arguments.rounds)
                cells = (f"{1e3 * seconds / layers:,.1f}" for seconds in times)
                print_row([name, tokens, *cells, f"{min(times[1:]) / times[0]:.2f}"])


if __name__ == "__main__":
    main()
