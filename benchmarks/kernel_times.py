"""Show which kernels a step's time goes to, with every expert resident. It needs CUDA, for PyTorch's profiler.

Kernels overlap, so each is charged from the end of the one before it.
"""

import argparse
import json
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from time import perf_counter

from figures import print_heading, print_row
from torch.profiler import ProfilerActivity, profile

import strata_core as strata
from strata_core.api.model import engine_of
from strata_core.cli.real_use import TRACE_STEPS
from strata_core.engine.sequence import Sequence
from strata_core.engine.tracing import MAX_DECODE_TOKENS

REPEATS = 3


def run_step(sequence: Sequence, tokens: int) -> None:
    ids = [position % TRACE_STEPS for position in range(sequence.length, sequence.length + tokens)]
    (sequence.prefill if tokens > MAX_DECODE_TOKENS else sequence.decode)(ids)


def kernel_microseconds(sequence: Sequence, tokens: int) -> dict[str, list[float]]:
    """Returns the time of each launch in REPEATS steps, by the kernel's name and grid."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(REPEATS):
            run_step(sequence, tokens)
    with tempfile.TemporaryDirectory() as scratch:
        profiler.export_chrome_trace(str(trace := Path(scratch, "trace.json")))
        events = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("cat") == "kernel"]
    times, last_end = defaultdict(list), 0.0
    for index, event in enumerate(sorted(events, key=lambda event: event["ts"] + event["dur"])):
        name = re.sub(r"strata_\w+::|Kernel|void run_kernel| ", "", event["name"].replace("::run_kernel", ""))
        starts_a_step, end = index % (len(events) // REPEATS) == 0, event["ts"] + event["dur"]
        times[f"{name.split('(')[-1][:-1]} {event['args']['grid'][:2]}"].append(
            event["dur"] if starts_a_step else end - last_end
        )
        last_end = end
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("steps", nargs="+", metavar="TOKENS@DEPTH", help="such as 1@1000 or 24@33000")
    arguments = parser.parse_args()
    steps = [tuple(map(int, step.split("@"))) for step in arguments.steps]
    context = max(depth + (REPEATS + 2) * tokens for tokens, depth in steps)
    with engine_of(strata.load(arguments.model, "cuda", "100%", max_context=context)) as model:
        for tokens, depth in steps:
            sequence = model.emptied()
            if depth:
                run_step(sequence, depth)
            for _ in range(2):  # the first records the graph
                start = perf_counter()
                run_step(sequence, tokens)
            elapsed, times = perf_counter() - start, kernel_microseconds(sequence, tokens)
            launches, total = sum(map(len, times.values())) // REPEATS, sum(map(sum, times.values())) / REPEATS
            print(
                f"\n{tokens} at {depth}: {1e3 * elapsed:.2f} ms; profiled, {launches} launches in {total / 1e3:.2f} ms"
            )
            print_heading("Kernel and grid", "Launches", "µs each", "ms")
            for name, each in times.items():
                if sum(each) > 0.003 * total * REPEATS:
                    mean, milliseconds = sum(each) / len(each), sum(each) / REPEATS / 1e3
                    print_row([name, str(len(each) // REPEATS), f"{mean:.1f}", f"{milliseconds:.2f}"])


if __name__ == "__main__":
    main()
