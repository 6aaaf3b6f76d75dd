"""What several benchmarks measure and print in the same way."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

TIMES = "prompt158", "prompt452", "turn24", "deep_turn24", "deep_turn200"  # the other workloads are rates
STRATA = "-m", "strata_core"


def resident_bytes() -> int:
    """Returns this process's resident memory, without the pages of files. Pinned memory may count as shared."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem"))


def bench(
    model: Path, *flags: str, cpu_share: str, variables: Mapping[str, str] = {}, program: Sequence[str] = STRATA
) -> dict[str, Any]:
    """Returns the report of `strata bench`, from a new process. `program` is what Python runs as `strata`."""
    command = [sys.executable, *program, "bench", str(model), *flags, "--json"]
    environment = {**os.environ, "STRATA_CPU_SHARE": cpu_share, **variables}
    report: dict[str, Any] = json.loads(subprocess.check_output(command, env=environment))
    return report


def spread(values: Sequence[float]) -> str:
    digits = (max(values) < 2000) + (max(values) < 10)
    return "{} ({} to {})".format(*(f"{of(values):,.{digits}f}" for of in (median, min, max)))


def speed_ratio(workload: str, ours: Sequence[float], theirs: Sequence[float]) -> float:
    ratio = median(ours) / median(theirs)
    return 1 / ratio if workload in TIMES else ratio


def print_heading(*names: str, labels: int = 1) -> None:
    """Prints the heading of a Markdown table, whose first columns hold `labels`, and the others numbers."""
    print_row(names)
    print("|" + "---|" * labels + "--:|" * (len(names) - labels))


def print_row(cells: Iterable[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
