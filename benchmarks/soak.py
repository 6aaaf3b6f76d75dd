"""Whether memory grows: over a long run of tokens with prompts in between, and over many loads and closes."""

import argparse
import gc
from pathlib import Path

import numpy as np
from figures import print_heading, print_row, resident_bytes

import strata_core as strata
from strata_core.api.model import engine_of
from strata_core.engine.engine import Engine
from strata_core.engine.sampler import Sampling
from strata_core.runtime.registry import open_backend
from strata_core.util.sizes import MIB

LONGEST_PROMPT, ANSWER = 1500, 250
LOOKS = 4


def answer(model: Engine, rng: np.random.Generator, tokens: int, longest_prompt: int) -> None:
    """To a prompt of a new length, since steps are recorded by their shape."""
    first, length = rng.integers(1, longest_prompt, 2)
    prompt = np.arange(first, first + length) % model.network.vocabulary
    for _ in model.continuation(prompt.tolist(), tokens, Sampling(), frozenset()):
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--expert-cache", default="25%")
    parser.add_argument("--draft", default="off")
    parser.add_argument("--tokens", type=int, default=20000)
    parser.add_argument("--loads", type=int, default=20)
    parser.add_argument("--longest-prompt", type=int, default=LONGEST_PROMPT)
    arguments = parser.parse_args()
    rng, longest = np.random.default_rng(0), arguments.longest_prompt
    gc.disable()  # closing must not need a collection

    def load() -> Engine:
        given = arguments.model, arguments.backend, arguments.expert_cache, longest + ANSWER
        return engine_of(strata.load(*given, draft=arguments.draft))

    with open_backend(arguments.backend) as witness:
        free = witness.memory._runtime.free_bytes
        idle = free()

        def look(when: str) -> None:
            counts = (len(list(Path("/proc/self", folder).iterdir())) for folder in ("task", "fd"))
            device = "" if witness.device.unified_memory else f"{(idle - free()) / MIB:,.0f}"
            print_row([when, device, f"{resident_bytes() / MIB:,.1f}", *counts])

        print_heading("After", "Device, MiB", "Host, MiB", "Threads", "Descriptors")
        with load() as model:
            for answered in range(1, (answers := arguments.tokens // ANSWER) + 1):
                answer(model, rng, ANSWER, longest)
                if answered * LOOKS % answers < LOOKS:
                    look(f"{answered * ANSWER:,} tokens")
        for loaded in range(1, arguments.loads + 1):
            with load() as model:
                answer(model, rng, 16, longest)
            if loaded == 1 or loaded * LOOKS % arguments.loads < LOOKS:
                look(f"load and close {loaded}")


if __name__ == "__main__":
    main()
