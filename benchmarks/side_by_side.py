"""Run the workloads of `strata bench` on this package and on llama.cpp, turn about, on a timing model."""

import argparse
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

from figures import STRATA, TIMES, bench, print_heading, print_row, speed_ratio, spread
from flash_next_model import write_flash_next_model
from llama_build import LlamaBuild, add_llama_arguments
from llama_workloads import Figures, llama_server
from published_models import MODELS
from trace_model import write_trace_model

from strata_core.cli.workloads import SETS, SUMMARIES, chosen_workloads
from strata_core.runtime.registry import open_backend
from strata_core.util.errors import InputError
from strata_core.util.sizes import MIB, format_size
from strata_core.weights.experts import find_experts
from strata_core.weights.gguf_file import ModelFile

Results = dict[tuple[int, str], dict[str, list[float]]]  # by cache and figure, and then by arm
RESIDENT = "all"  # which is 0 among sizes in MiB


@dataclass(frozen=True)
class Arm:
    """A way to run our engine."""

    heading: str
    cpu_share: str = "auto"
    variables: dict[str, str] = field(default_factory=dict)
    program: tuple[str, ...] = STRATA


LESSER_GPU = str(Path(__file__).with_name("lesser_gpu.py"))
RING = {"STRATA_REGISTER_MAPPING": "0"}
ARMS = {
    "default": Arm("Strata Core"),
    "no-cpu": Arm("With `STRATA_CPU_SHARE=0`", "0"),
    "ring": Arm("On the ring", variables=RING),
    "ring-no-cpu": Arm("On the ring, without the CPU", "0", RING),
    "refused": Arm("With the mapping refused", program=(LESSER_GPU, "--refuse-mapping")),
}


def vram_mib() -> int:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


def with_peak_vram(run: Callable[[], Figures], baseline: int) -> Figures:
    """Each engine holds its memory for seconds at a time, so a look every half second finds the peak."""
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
    if figures.pop("on_trace") is False:  # it is None without decode, where every id is given
        sys.exit("a run left the trace, so its timing means nothing")
    return figures | {"VRAM": max(samples) - baseline}


def expert_bytes(model: Path) -> int:
    with ModelFile(model) as file:
        return find_experts(file).nbytes


def in_mib(cache: str, model: Path) -> int:
    if cache == RESIDENT:
        return 0
    return int(expert_bytes(model) * float(cache[:-1]) / 100 / MIB) if cache.endswith("%") else int(cache)


def require_ram(model: Path) -> None:
    """Exits if our engine would stream from the disk, since llama.cpp keeps its pinned copy while we run."""
    with open_backend("cpu") as host:
        spare = host.memory.pinnable
    if expert_bytes(model) > spare:
        sys.exit(f"{format_size(spare)} of spare RAM beside llama.cpp's copy of the experts is too little for ours")


def split_into_sets(listed: str) -> dict[str, list[str]]:
    """Each set runs by itself, since it has its own context size. Decode opens the standard set, to check the trace."""
    try:
        names = chosen_workloads(listed.replace(",", " ").split() or ["decode"])
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    sets = {title: [name for name in members if name in names] for title, members in SETS.items()}
    if sets["standard"]:
        sets["standard"] = chosen_workloads(["decode", *sets["standard"]])
    return {title: members for title, members in sets.items() if members}


def run_strata(model: Path, cache: int, workloads: str, arm: Arm) -> Figures:
    flags = "--backend=cuda", f"--expert-cache={f'{cache}MiB' if cache else '100%'}", f"--workloads={workloads}"
    report = bench(model, *flags, cpu_share=arm.cpu_share, variables=arm.variables, program=arm.program)
    figures = {name: result["value"] for name, result in report["workloads"].items()}
    if "decode" in figures:
        figures["hits"] = report["workloads"]["decode"]["hit_rate"]
    return figures | {"on_trace": report["on_trace"]}


def record(results: Results, cache: int, title: str, arm: str, figures: Figures) -> None:
    print(f"{cache or RESIDENT}, {title}, {arm}: {figures}", file=sys.stderr, flush=True)
    for figure, value in figures.items():
        results[cache, f"VRAM {title}" if figure == "VRAM" else figure][arm].append(value)


def print_speeds(results: Results, caches: dict[int, str], arms: list[str]) -> None:
    print_heading(
        "Workload", "Cache, MiB", "llama.cpp", *(cell for arm in arms for cell in (ARMS[arm].heading, "Ratio"))
    )
    for workload, (cache, name) in product(SUMMARIES, caches.items()):
        if found := results.get((cache, workload)):
            cells = [f"{workload}, {'ms' if workload in TIMES else 'tok/s'}", name, spread(found["llama"])]
            for ours in map(found.get, arms):
                cells += [spread(ours), f"{speed_ratio(workload, ours, found['llama']):.2f}"] if ours else ["", ""]
            print_row(cells)


def print_memory(results: Results, caches: dict[int, str], arms: list[str]) -> None:
    print_heading("Set", "Cache, MiB", "Arm", "Hits in decode", "Peak VRAM, MiB", "llama.cpp's", labels=3)
    for title, (cache, name), arm in product(SETS, caches.items(), arms):
        if arm in (peaks := results.get((cache, f"VRAM {title}"), {})):
            hits = f"{median(results[cache, 'hits'][arm]):.1%}" if cache and title == "standard" else ""
            ours, theirs = max(peaks[arm]), max(peaks["llama"])
            print_row([title, name, arm, hits, f"{ours:,}" + " **(more)**" * (ours > theirs), f"{theirs:,}"])


def print_tables(results: Results, arms: list[str]) -> None:
    caches = {cache: f"{cache:,}" if cache else RESIDENT for cache, _ in results}
    arms = list(dict.fromkeys(["default", *arms] if 0 in caches else arms))
    print_speeds(results, caches, arms)
    print()
    print_memory(results, caches, arms)


def measure(arguments: argparse.Namespace, driver: Path, model: Path, results: Results) -> list[str]:
    """Adds to `results`, and returns the arms that failed. With every expert resident, our arms are all the same."""
    idle, failed = vram_mib(), []
    for mode in ("resident", "cached"):
        caches = [in_mib(cache, model) for cache in arguments.caches if (cache == RESIDENT) == (mode == "resident")]
        if not caches:
            continue
        with llama_server(driver, model, mode) as run_llama:
            for cache, (title, names) in product(caches * arguments.rounds, arguments.workloads.items()):
                workloads = ",".join(names)
                record(results, cache, title, "llama", with_peak_vram(partial(run_llama, cache, workloads), idle))
                if cache:
                    require_ram(model)
                for arm in arguments.arms if cache else ["default"]:
                    run = partial(run_strata, model, cache, workloads, ARMS[arm])
                    try:
                        record(results, cache, title, arm, with_peak_vram(run, vram_mib()))
                    except subprocess.CalledProcessError:  # it has printed its error
                        failed.append(f"{arm} ({title}, {cache or RESIDENT})")
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a routing trace, as trace_model.py describes")
    add_llama_arguments(parser)
    parser.add_argument("--model", type=Path, help="keep the timing model here, and use it if it exists")
    parser.add_argument("--caches", nargs="+", default=[RESIDENT, "8192", "4096", "2048"], help="MiB, N%% or 'all'")
    parser.add_argument("--flash-next", type=int, metavar="LAYERS", help="time Qwen3.8-Flash-Next's shapes; it has 48")
    parser.add_argument("--shapes", choices=MODELS, help="time this published file's shapes and types")
    parser.add_argument(
        "--workloads",
        type=split_into_sets,
        default="standard",
        help="as for `strata bench`, such as standard,real_use; decode runs before any other of the standard set",
    )
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=["default", "no-cpu"], help="ours, with a cache")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    results: Results = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as scratch:
        driver = LlamaBuild.from_arguments(arguments).compile("llama_workloads.cpp", Path(scratch))
        model = arguments.model or Path(scratch, "trace.gguf")
        if not model.exists() and arguments.flash_next:
            write_flash_next_model(arguments.trace, model, arguments.flash_next)
        elif not model.exists() and arguments.shapes:
            MODELS[arguments.shapes](arguments.trace, 0, False).write(model)
        elif not model.exists():
            write_trace_model(arguments.trace, model)
        failed = measure(arguments, driver, model, results)
    print_tables(results, arguments.arms)
    if failed:
        sys.exit(f"these arms failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
