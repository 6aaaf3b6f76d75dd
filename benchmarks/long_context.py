"""Fill a very long context on a timing model and decode there, beside llama.cpp, with every expert resident."""

import argparse
import tempfile
from pathlib import Path

from figures import print_heading, print_row
from llama_build import LlamaBuild, add_llama_arguments
from llama_workloads import Figures, llama_server

import strata_core as strata
from strata_core.api.model import engine_of
from strata_core.cli.real_use import TRACE_STEPS
from strata_core.cli.stopwatch import Stopwatch
from strata_core.engine.request import KV_TYPES

WARM_UP, STEPS = 16, 128  # tokens decoded; the first is as in llama_workloads.cpp


def run_strata(model: Path, depth: int, kv: str) -> Figures:
    ids = [position % TRACE_STEPS for position in range(depth + WARM_UP + STEPS)]
    steps = [[token] for token in ids[depth:]]
    with engine_of(strata.load(model, "cuda", "100%", max_context=len(ids), kv=kv)) as engine:
        watch = Stopwatch(engine)
        prefill = depth / watch.time_prompt(ids[:depth])
        watch.time_batches(steps[:WARM_UP])
        return {"prefill": prefill, "decode": STEPS / watch.time_batches(steps[WARM_UP:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="from trace_model.py or flash_next_model.py")
    parser.add_argument("depth", type=int, help="tokens in the context")
    parser.add_argument("--kv", choices=KV_TYPES, default=KV_TYPES[0], help="llama.cpp's int8 is q8_0")
    add_llama_arguments(parser)
    arguments = parser.parse_args()
    ours = run_strata(arguments.model, arguments.depth, arguments.kv)
    with tempfile.TemporaryDirectory() as scratch:
        driver = LlamaBuild.from_arguments(arguments).compile("llama_workloads.cpp", Path(scratch))
        with llama_server(driver, arguments.model, "resident", arguments.depth, STEPS) as run_llama:
            theirs = run_llama(0, f"far_decode,{arguments.kv}")
    print_heading("Tokens a second", "llama.cpp", "Strata Core", "Ratio")
    for name, rate in ours.items():
        print_row([name, f"{theirs[name]:,.1f}", f"{rate:,.1f}", f"{rate / theirs[name]:.2f}"])


if __name__ == "__main__":
    main()
