"""Time a gated residual's read at Qwen3.8-Flash-Next's sizes on each path, with the weights rotated past the L2."""

import argparse
from contextlib import ExitStack
from itertools import product

import numpy as np
from products import ROTATED_BYTES, median_seconds

from strata_core.runtime.registry import open_backend
from strata_core.tuning.probes import hyper_connection_chain
from strata_core.weights.types import TYPES

COPIES = ROTATED_BYTES // (2 * 320 * 4 * 2560)  # of the two matrices: enough at a byte a weight
WINDOWS = (1, 4, 8)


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
            steps = [
                hyper_connection_chain(arm, TYPES[name], COPIES, COPIES, tokens)
                for arm in map(stack.enter_context, opened)
                for tokens in WINDOWS
            ]
            times = np.reshape(median_seconds(*steps, rounds=51), (len(arms), -1)) * 1e6 / COPIES
        for (path, max4), row in zip(arms, times, strict=True):
            print(f"| {name} | {path} | {max4} | {' | '.join(f'{time:.2f}' for time in row)} |")


if __name__ == "__main__":
    main()
