"""Time a timing model on lists of devices, such as 0 and 0,0, and compare each one's logits with the first's.

Two stages on one GPU cannot be faster than one. They show what the handover between stages costs. A first prompt
includes the recording of its command lists, and a later one does not.
"""

import argparse
from statistics import median
from time import perf_counter

import numpy as np

import strata_core as strata
from strata_core.api.model import engine_of
from strata_core.engine.engine import Engine
from strata_core.engine.sampler import Floats, Sampling


def prefill_rate(engine: Engine, prompt: list[int]) -> float:
    sequence = engine.emptied()
    start = perf_counter()
    sequence.prefill(prompt)
    return len(prompt) / (perf_counter() - start)


def measure(engine: Engine, prompt: list[int], steps: int) -> tuple[str, Floats]:
    """Returns the table's rates, and some logits.

    Nothing of the engine may outlive this call. It would keep the file mapped, and be freed on the next one's clock.
    """
    engine.sequence.prefill(prompt[:512])  # which loads the kernels
    first = prefill_rate(engine, prompt)
    logits = [engine.runner.logits.read(1).copy(), *(engine.sequence.decode([token]).copy() for token in range(3))]
    later = median(prefill_rate(engine, prompt) for _ in range(3))

    engine.emptied()
    times = [perf_counter() for _ in engine.continuation([0], 3 * steps + 8, Sampling(), frozenset())][7:]
    decode = steps / median(np.diff(times[::steps]))
    return f"{first:,.0f} | {later:,.0f} | {decode:.1f}", np.vstack(logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("devices", nargs="+")
    parser.add_argument("--expert-cache", default="100%")
    parser.add_argument("--prompt", type=int, default=8000, help="tokens of the timed prompt")
    parser.add_argument("--steps", type=int, default=256, help="tokens in each of three rounds of decoding")
    arguments = parser.parse_args()
    prompt, steps, expected = list(range(arguments.prompt)), arguments.steps, None
    print("| Devices | First prompt, tok/s | Later prompts, tok/s | Decode, tok/s | Logits' largest difference |")
    print("|---|--:|--:|--:|--:|")
    for device in arguments.devices:
        context = max(len(prompt), 3 * steps) + 64
        with engine_of(strata.load(arguments.model, "auto", arguments.expert_cache, context, device=device)) as engine:
            rates, logits = measure(engine, prompt, steps)
        expected = logits if expected is None else expected
        print(f"| {device} | {rates} | {np.abs(logits - expected).max():.2g} |", flush=True)


if __name__ == "__main__":
    main()
