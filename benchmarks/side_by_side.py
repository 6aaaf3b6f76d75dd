"""Run the standard workloads on this package and on llama.cpp, turn about, on a model made from a routing trace."""

import argparse
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

from figures import TIMES, bench, print_heading, print_row, speed_ratio, spread
from flash_next_model import write_flash_next_model
from llama_build import LlamaBuild, add_llama_arguments
from llama_workloads import Figures, llama_server
from trace_model import write_trace_model

from strata_core.cli.workloads import WORKLOADS
from strata_core.sizes import MIB
from strata_core.weights.experts import find_experts
from strata_core.weights.gguf_file import ModelFile

Results = dict[tuple[int, str], dict[str, list[float]]]  # by cache and figure, and then by arm
RESIDENT = "all"  # which is 0 among sizes in MiB
CPU_SHARES = "auto", "0"


def vram_mib() -> int:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


def with_peak_vram(run: Callable[[], Figures], baseline: int) -> Figures:
    """Neither engine gives memory back before its run ends, so a look every half second finds the peak."""
    finished, samples = threading.Event(), [baseline]

    def watch() -> None:
        while not finished.wait(0.5):
            samples.append(vram_mib())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        figures = run()
    finally:
        finished.set()
        watcher.join()
    if not figures.pop("on_trace"):
        sys.exit("a run left the trace, so its timing means nothing")
    return figures | {"VRAM": max(samples) - baseline}


def in_mib(cache: str, model: Path) -> int:
    if cache == RESIDENT:
        return 0
    if not cache.endswith("%"):
        return int(cache)
    with ModelFile(model) as file:
        return int(find_experts(file).nbytes * float(cache[:-1]) / 100 / MIB)


def run_strata(model: Path, cache: int, workloads: str, cpu_share: str) -> Figures:
    flags = "--backend=cuda", f"--expert-cache={f'{cache}MiB' if cache else '100%'}", f"--workloads={workloads}"
    report = bench(model, *flags, cpu_share=cpu_share)
    figures = {name: result["value"] for name, result in report["workloads"].items()}
    return figures | {"on_trace": report["on_trace"], "hits": report["workloads"]["decode"]["hit_rate"]}


def print_tables(results: Results) -> None:
    """As docs/benchmarks.md has them."""
    caches = {cache: f"{cache:,}" if cache else RESIDENT for cache, _ in results}
    print_heading("Workload", "Cache, MiB", "llama.cpp", "Strata Core", "Ratio", "With `STRATA_CPU_SHARE=0`", "Ratio")
    for workload, (cache, name) in product(WORKLOADS, caches.items()):
        if arms := results.get((cache, workload)):
            cells = [f"{workload}, {'ms' if workload in TIMES else 'tok/s'}", name, spread(arms["llama"])]
            for ours in map(arms.get, CPU_SHARES):
                cells += [spread(ours), f"{speed_ratio(workload, ours, arms['llama']):.2f}"] if ours else ["", ""]
            print_row(cells)
    print()
    print_heading("Cache, MiB", "Our hits in decode", "Without the CPU", "Our peak VRAM, MiB", "llama.cpp's", labels=0)
    for cache, name in caches.items():
        hits = (f"{median(results[cache, 'hits'][share]):.1%}" if cache else "" for share in CPU_SHARES)
        print_row([name, *hits, *(f"{max(results[cache, 'VRAM'][arm]):,}" for arm in (CPU_SHARES[0], "llama"))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a routing trace, as trace_model.py describes")
    add_llama_arguments(parser)
    parser.add_argument("--model", type=Path, help="keep the timing model here, and use it if it exists")
    parser.add_argument("--caches", nargs="+", default=[RESIDENT, "8192", "4096", "2048"], help="MiB, N%% or 'all'")
    parser.add_argument("--flash-next", type=int, metavar="LAYERS", help="time Qwen3.8-Flash-Next's shapes; it has 48")
    parser.add_argument("--workloads", default=",".join(WORKLOADS[1:]), help="those to run after decode")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    workloads = f"decode,{arguments.workloads}".rstrip(",")

    results: Results = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as scratch:
        driver = LlamaBuild.from_arguments(arguments).compile("llama_workloads.cpp", Path(scratch))
        model = arguments.model or Path(scratch, "trace.gguf")
        if not model.exists() and arguments.flash_next:
            write_flash_next_model(arguments.trace, model, arguments.flash_next)
        elif not model.exists():
            write_trace_model(arguments.trace, model)
        idle = vram_mib()
        for mode in ("resident", "cached"):
            caches = [in_mib(cache, model) for cache in arguments.caches if (cache == RESIDENT) == (mode == "resident")]
            if not caches:
                continue
            with llama_server(driver, model, mode) as run_llama:
                for cache in caches * arguments.rounds:
                    arms = {"llama": with_peak_vram(partial(run_llama, cache, workloads), idle)}
                    for share in CPU_SHARES[: None if cache else 1]:
                        arms[share] = with_peak_vram(partial(run_strata, model, cache, workloads, share), vram_mib())
                    print(f"{cache}: {arms}", file=sys.stderr)
                    for arm, figures in arms.items():
                        for figure, value in figures.items():
                            results[cache, figure][arm].append(value)
    print_tables(results)


if __name__ == "__main__":
    main()
