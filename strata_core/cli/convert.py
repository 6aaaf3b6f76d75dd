"""Turn a Hugging Face checkpoint into a GGUF file."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from strata_core.cli.output import show
from strata_core.convert import DEFAULT_MODEL, OUTPUT_TYPES, convert


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=f"a checkpoint's folder, or an id such as {DEFAULT_MODEL}")
    parser.add_argument("output", nargs="?", metavar="OUTPUT", help="the file to write (default: NAME-TYPE.gguf)")
    parser.add_argument(
        "--type", type=str.upper, choices=OUTPUT_TYPES, default="Q8_0", help="the weights' type (%(default)s)"
    )


def execute(arguments: Namespace) -> None:
    name = Path(os.path.abspath(arguments.source)).name  # noqa: PTH100 - unlike resolve, it keeps a link's own name
    show(str(convert(arguments.source, Path(arguments.output or f"{name}-{arguments.type}.gguf"), arguments.type)))
