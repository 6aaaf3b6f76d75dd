"""Compare STRATA_CPU_SHARE=auto with 0 where CPU offload has little to gain: few cores, or a busy host."""

import argparse
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from figures import bench, print_heading, print_row, speed_ratio, spread

SHARES = "auto", "0"


class Case(NamedTuple):
    cores: int | None = None
    is_busy: bool = False


CASES = {
    "Every core busy": Case(is_busy=True),
    "4 cores": Case(cores=4),
}


@contextmanager
def host_for(case: Case) -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, sorted(cores)[: case.cores])
        for _ in cores if case.is_busy else ():
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="from trace_model.py")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--expert-cache", default="4096MiB")
    parser.add_argument("--decode-steps", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    flags = [f"--backend={arguments.backend}", f"--decode-steps={arguments.decode_steps}"]

    print_heading("Case", "Workload", *(f"`{share}`" for share in SHARES), "Speed ratio", labels=2)
    for name, case in CASES.items():
        results: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        with host_for(case):
            for share in SHARES * arguments.rounds:
                own = f"--expert-cache={arguments.expert_cache}", "--workloads=decode,window4,prompt158"
                workloads = bench(arguments.model, *flags, *own, cpu_share=share)["workloads"]
                print(f"{name}, {share}: {workloads}", file=sys.stderr)
                for workload, result in workloads.items():
                    results[workload, result["unit"]][share].append(result["value"])
        for (workload, unit), arms in results.items():
            ratio = speed_ratio(workload, *(arms[share] for share in SHARES))
            print_row([name, f"{workload}, {unit}", *map(spread, arms.values()), f"{ratio:.3f}"])


if __name__ == "__main__":
    main()
