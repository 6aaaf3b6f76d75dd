"""Time the CPU backend and llama.cpp, turn about, on the same token ids: a prompt, and then one token at a time."""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from llama_build import LlamaBuild, add_llama_arguments
from llama_cpu import VARIANTS, LlamaCpu

import strata_core as strata
from strata_core.api.model import engine_of
from strata_core.engine.engine import Engine
from strata_cpu.probe import usable_cores

OURS = "Strata Core"


def seconds(model: Engine, ids: list[int], prompt: int) -> tuple[float, float]:
    sequence = model.emptied()
    sequence.prefill(ids[:prompt])  # to warm up, as llama_cpu.cpp does
    sequence.decode(ids[prompt : prompt + 1])
    sequence, start = model.emptied(), time.perf_counter()
    sequence.prefill(ids[:prompt])
    prompted = time.perf_counter()
    for token in ids[prompt:]:
        sequence.decode([token])
    return prompted - start, time.perf_counter() - prompted


def summary(rates: list[float]) -> str:
    return f"{median(rates):7.1f} ({min(rates):.1f} to {max(rates):.1f})".ljust(28)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    add_llama_arguments(parser)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt", type=int, default=64, help="tokens in the prompt")
    parser.add_argument("--tokens", type=int, default=128, help="tokens decoded after it")
    arguments = parser.parse_args()
    os.environ["STRATA_THREADS"] = str(arguments.threads)
    llama = LlamaCpu(LlamaBuild.from_arguments(arguments), arguments.model, arguments.threads)
    prompt, tokens = arguments.prompt, arguments.tokens

    with engine_of(strata.load(arguments.model, "cpu", "auto", prompt + tokens)) as model:
        ids = np.random.default_rng(0).integers(model.network.vocabulary, size=prompt + tokens).tolist()
        arms: dict[str, Callable[[], tuple[float, float]]] = {OURS: partial(seconds, model, ids, prompt)}
        arms |= {name: partial(llama.seconds, ids, prompt, flash) for name, flash in VARIANTS.items()}
        rounds = [{name: run() for name, run in arms.items()} for _ in range(arguments.rounds)]

    prompting = {name: [prompt / times[name][0] for times in rounds] for name in arms}
    decoding = {name: [tokens / times[name][1] for times in rounds] for name in arms}
    print(f"Tokens a second on {arguments.threads} threads: the median and range of {arguments.rounds} rounds")
    print(f"{'':28}{'  decode':28}  prompt")
    for name in arms:
        print(f"{name:28}{summary(decoding[name])}{summary(prompting[name])}".rstrip())
    best = max(median(decoding[name]) for name in VARIANTS)
    print(f"Decode runs at {median(decoding[OURS]) / best:.2f} times llama.cpp's best")


if __name__ == "__main__":
    main()
