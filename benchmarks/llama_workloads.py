"""llama.cpp with its expert cache, through llama_workloads.cpp."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

Figures = dict[str, float]


@contextmanager
def llama_server(driver: Path, model: Path, mode: str, *lengths: int) -> Iterator[Callable[[int, str], Figures]]:
    """Runs workloads with a cache of so many MiB. One process serves every run, because its pinned load is slow."""
    command = [str(word) for word in (driver, model, mode, *lengths)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run(cache: int, workloads: str) -> Figures:
            assert process.stdin and process.stdout
            print(cache, workloads, file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                sys.exit("llama.cpp failed")
            figures: Figures = json.loads(answer)
            return figures

        yield run
