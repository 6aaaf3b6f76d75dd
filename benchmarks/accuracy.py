"""Measure how far a backend's predictions, and llama.cpp's, are from a float32 pass over the same weights."""

import argparse
import runpy
import sys
from pathlib import Path

import numpy as np
from llama_build import LlamaBuild, add_llama_arguments
from llama_cpu import VARIANTS, LlamaCpu
from numpy.typing import NDArray

import strata_core as strata
from strata_core.api.model import engine_of
from strata_core.engine.request import KV_TYPES
from strata_core.util.writing import published
from strata_cpu.probe import usable_cores

REFERENCE_MODEL = Path(__file__).parents[1] / "tests" / "support" / "reference_model.py"
Logits = NDArray[np.float32]


def exact_logits(model: Path, ids: list[int], rows: slice, kept: Path | None) -> Logits:
    if kept and kept.exists():
        with np.load(kept) as stored:
            if stored["ids"].tolist() != ids or len(stored["logits"]) != len(ids[rows]):
                sys.exit(f"{str(kept)!r} was made from other tokens")
            return np.asarray(stored["logits"])
    logits: Logits = runpy.run_path(str(REFERENCE_MODEL))["reference_logits"](model, ids, np.float32)[rows]
    if kept:
        with published(kept) as draft, draft.open("wb") as file:
            np.savez(file, ids=ids, logits=logits)
    return logits


def log_softmax(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def report(name: str, logits: Logits, exact: Logits) -> None:
    expected = log_softmax(exact)
    divergences = (np.exp(expected) * (expected - log_softmax(logits))).sum(axis=1)
    agreement = np.mean(logits.argmax(axis=1) == exact.argmax(axis=1))
    print(f"{name:28}{divergences.mean():10.4f}{np.median(divergences):12.5f}{agreement:16.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--expert-cache", default="auto", help="one with misses lets STRATA_CPU_SHARE take some")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="compare only the last of every N positions")
    parser.add_argument("--reference", type=Path, help="an .npz file that keeps this model's exact logits between runs")
    parser.add_argument("--kv", nargs="+", choices=KV_TYPES, default=KV_TYPES[:1])
    add_llama_arguments(parser, required=False)
    arguments = parser.parse_args()
    if bool(arguments.llama_source) != bool(arguments.llama_libraries):
        parser.error("--llama-source and --llama-libraries go together")

    ours, rows = {}, slice(arguments.every - 1, None, arguments.every)
    for kv in arguments.kv:
        with engine_of(
            strata.load(arguments.model, arguments.backend, arguments.expert_cache, max_context=arguments.tokens, kv=kv)
        ) as model:
            ids = model.tokenizer.encode(arguments.text.read_text())[: arguments.tokens]
            ours[f"Strata Core, {model.backend.plugin.name}, kv {kv}"] = model.logits(ids)[rows]
    exact = exact_logits(arguments.model, ids, rows, arguments.reference)
    print(f"{f'{len(ids)} tokens':28}{'mean KL':>10}{'median KL':>12}{'same top token':>16}")
    for name, logits in ours.items():
        report(name, logits, exact)
    if arguments.llama_source:
        llama = LlamaCpu(LlamaBuild.from_arguments(arguments), arguments.model, usable_cores())
        for name, flash_attention in VARIANTS.items():
            report(name, llama.logits(ids, flash_attention)[rows], exact)


if __name__ == "__main__":
    main()
