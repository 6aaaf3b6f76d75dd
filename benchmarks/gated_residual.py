"""Time a gated residual's read at Qwen3.8-Flash-Next's sizes on each path, with the weights rotated past the L2."""

import argparse
from contextlib import ExitStack
from itertools import product

import numpy as np
from products import ROTATED_BYTES, median_seconds

from strata_core import ops
from strata_core.api.gated_residual import GatedWeights, gated_products
from strata_core.nn.weights import Weight
from strata_core.runtime.backend import Backend
from strata_core.runtime.registry import open_backend
from strata_core.weights.reference import random_blocks
from strata_core.weights.types import TYPES

STREAMS, HIDDEN, RANK = 4, 2560, 320
WIDTH = STREAMS * HIDDEN
COPIES = ROTATED_BYTES // (2 * RANK * WIDTH)  # enough at a byte a weight
WINDOWS = (1, 4, 8)


def record_reads(backend: Backend, name: str) -> list[Step]:
    """For each window, a chain of reads with injection, each of its own copy of the weights."""
    rng, memory, kind = np.random.default_rng(0), backend.memory, TYPES[name]
    arrays = [random_blocks(kind, *shape, rng) for shape in ((RANK, WIDTH), (WIDTH, RANK), (STREAMS, WIDTH))]
    gain, state = (
        np.ones(WIDTH, np.float32).view(np.uint8),
        memory.place(rng.standard_normal((8, WIDTH), np.float32), "state"),
    )
    copies = [
        GatedWeights(*(Weight(array, kind, address=memory.place(array, "weights")) for array in (gain, *arrays)))
        for _ in range(COPIES)
    ]
    normalised, partials, out, injection = (memory.allocate(4 * 8 * WIDTH, "work space") for _ in range(4))
    split, steps = backend.settings.text("GR_PATH") != "plain", []
    for tokens in WINDOWS:
        streams = ops.HyperState(tokens, STREAMS, HIDDEN, RANK, normalised, partials)
        operations: list[ops.Operation] = []
        for weights in copies:
            operations.append(ops.HyperNorm(streams, state, 0, 0, weights.gain.address, 1e-6, split))
            operations += gated_products(backend, weights, streams, out, injection)
        steps.append(backend.record(operations))
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cuda")
    backend = parser.parse_args().backend
    print(f"| Type | GR_PATH | GR_DOWN_MAX4 | {' | '.join(f'{n} tokens, µs' for n in WINDOWS)} |")
    print(f"|---|---|---|{'--:|' * len(WINDOWS)}")
    for name in ("BF16", "Q8_0"):
        arms = list(product(("plain", "split", "staged"), (0, 1)))
        with ExitStack() as stack:
            opened = [open_backend(backend, overrides={"GR_PATH": path, "GR_DOWN_MAX4": max4}) for path, max4 in arms]
            steps = [step.run for arm in opened for step in record_reads(stack.enter_context(arm), name)]
            times = np.reshape(median_seconds(*steps, rounds=51), (len(arms), -1)) * 1e6 / COPIES
        for (path, max4), row in zip(arms, times, strict=True):
            print(f"| {name} | {path} | {max4} | {' | '.join(f'{time:.2f}' for time in row)} |")


if __name__ == "__main__":
    main()
