"""Time the GEMVs of one token, or of `--tokens`, for each weight type, beside ggml's kernels.

The weights are rotated past the caches. With several tokens, each of them takes every expert.
A time is that of a whole graph of products, divided by their number. It includes quantising the input on both sides.
On the CPU, ggml's weights stay in their blocks. llama.cpp repacks some types, and is faster than this shows for those.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from ggml_products import Ggml
from numpy.typing import NDArray

from strata_core import ops
from strata_core.runtime.backend import Backend
from strata_core.runtime.fusion import overlap_launches
from strata_core.runtime.lowering import matmul_kernels
from strata_core.runtime.registry import open_backend
from strata_core.weights.reference import random_blocks
from strata_core.weights.types import TYPES, QuantType
from strata_cpu.probe import usable_cores

ROTATED_BYTES = 200 << 20  # four times an H100's L2
NOT_IN_GGML_CUDA = ("TQ1_0", "TQ2_0")


@dataclass(frozen=True)
class Shape:
    experts: int  # 1 is a dense GEMV
    rows: int
    columns: int
    inputs: int = 1  # down takes a different input for each expert


SHAPES = {
    "30B query": Shape(1, 4096, 2048),
    "30B gate+up": Shape(8, 2 * 768, 2048),
    "30B down": Shape(8, 2048, 768, 8),
    "Next gate+up": Shape(10, 2 * 640, 2560),
    "Next down": Shape(10, 2560, 640, 10),
    "V4 gate+up": Shape(6, 2 * 2048, 4096),
    "V4 down": Shape(6, 4096, 2048, 6),
    "30B head": Shape(1, 151936, 2048),
}


def median_seconds(*calls: Callable[[], object], rounds: int = 15) -> list[float]:
    """Turn about, after enough runs for each to have recorded its graph."""
    times = np.zeros((3 + rounds, len(calls)))
    for row in times:
        for i, call in enumerate(calls):
            start = perf_counter()
            call()
            row[i] = perf_counter() - start
    return [median(column) for column in times[3:].T]


@contextmanager
def our_products(
    backend: Backend, kind: QuantType, blocks: NDArray[np.uint8], x: NDArray[np.float32], copies: int
) -> Iterator[Callable[[], object]]:
    (experts, rows, _), (tokens, inputs, columns) = blocks.shape, x.shape
    memory, groups = backend.memory, ops.Groups()
    source, activations = memory.place(x, "input"), memory.activations(tokens * inputs, columns, "input")
    out = memory.allocate(4 * tokens * experts * rows, "output")
    if experts > 1:
        most = min(tokens, ops.MAX_GEMV_TOKENS)
        pairs = [range(expert, tokens * experts, experts) for expert in range(experts)]
        parts = [(slot, own[at : at + most]) for slot, own in enumerate(pairs) for at in range(0, tokens, most)]
        words = np.zeros((len(parts), ops.GROUP_WORDS), np.int32)
        for group, (slot, part) in zip(words, parts, strict=True):
            group[: 2 + len(part)] = slot, len(part), *part
        groups = ops.Groups(memory.place(np.append(np.int32(len(words)), words), "groups"), most, len(words))
    quantise = ops.Activate(source, activations, tokens * inputs)
    backend.record([quantise]).run()
    operations: list[ops.Operation] = []
    with memory.temporary():
        for _ in range(copies):
            matrix = [(kind, ops.Matrix(memory.place(blocks, "weights"), blocks[0].nbytes, rows))]
            operations += [] if kind.is_float else [quantise]
            operations += matmul_kernels(
                backend, matrix, activations, out, tokens=tokens, groups=groups, pairs_per_input=experts // inputs
            )
        yield backend.record(overlap_launches(operations)).run


def measure(backend: Backend, ggml: Ggml | None, kind: QuantType, shape: Shape, tokens: int) -> str:
    if shape.columns % kind.block_weights:
        return ""
    rng = np.random.default_rng(0)
    some = random_blocks(kind, 64, shape.columns, rng)
    blocks = np.resize(some, (shape.experts, shape.rows, some.shape[1]))
    x = rng.standard_normal((tokens, shape.inputs, shape.columns), np.float32)
    copies = max(4, ROTATED_BYTES // blocks.nbytes // tokens)
    with ExitStack() as stack:
        calls = [stack.enter_context(our_products(backend, kind, blocks, x, copies))]
        if ggml and (backend.plugin.name == "cpu" or kind.name not in NOT_IN_GGML_CUDA):
            calls.append(stack.enter_context(ggml.products(kind.id, blocks, x, copies)))
        ours, *theirs = (seconds / copies for seconds in median_seconds(*calls))
    return f"{ours * 1e6:.1f}" + "".join(f" ({time / ours:.2f}x)" for time in theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--llama-libraries", type=Path, help="the folder of libggml-base.so")
    parser.add_argument("--types", nargs="+", default=list(TYPES), choices=TYPES)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--tokens", type=int, default=1)
    arguments = parser.parse_args()
    os.environ.setdefault("STRATA_THREADS", str(usable_cores()))
    ggml = arguments.llama_libraries and Ggml(arguments.llama_libraries, arguments.backend)
    print("Microseconds, and in brackets ggml's time over ours\n")
    print(f"| Type | {' | '.join(arguments.shapes)} |\n|---|{'--:|' * len(arguments.shapes)}")
    with open_backend(arguments.backend) as backend:
        for name in arguments.types:
            cells = (measure(backend, ggml, TYPES[name], SHAPES[shape], arguments.tokens) for shape in arguments.shapes)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
