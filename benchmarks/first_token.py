"""Seconds from the start of a new process to its first token, with the file in the page cache and the kernels built."""

import argparse
import subprocess
import sys
from time import perf_counter

from figures import print_heading, print_row, spread

PROMPT = ",".join(map(str, range(158)))


def seconds(*flags: str) -> float:
    command, start = [sys.executable, "-m", "strata_core", "run", *flags, "--ids", PROMPT, "-n1"], perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        token, elapsed = process.stdout.read(1), perf_counter() - start
        process.stdout.read()
    if process.returncode or not token:
        sys.exit("there was no token")
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--caches", nargs="+", default=["auto", "4GiB"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    flags = arguments.model, f"--backend={arguments.backend}"
    seconds(*flags)
    print_heading("Cache", "Seconds")
    for cache in arguments.caches:
        print_row([cache, spread([seconds(*flags, f"--expert-cache={cache}") for _ in range(arguments.rounds)])])


if __name__ == "__main__":
    main()
