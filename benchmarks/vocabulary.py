"""How long a real vocabulary takes to open: from the file's header to the first text's ids."""

import argparse
from pathlib import Path
from time import perf_counter

from figures import spread

from strata_core.text.tokenizer import Tokenizer
from strata_core.weights.gguf_file import ModelFile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file, which needs no tensors")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, times = parser.parse_args(), []
    for _ in range(arguments.rounds):
        start = perf_counter()
        with ModelFile(arguments.model) as file:
            # Any splitting is as quick to set up, and the largest vocabularies at hand name one that we lack.
            Tokenizer({**file.metadata, "tokenizer.ggml.pre": "default"}).encode("Hello")
            times.append(perf_counter() - start)
    print(f"{spread(times)} s")


if __name__ == "__main__":
    main()
