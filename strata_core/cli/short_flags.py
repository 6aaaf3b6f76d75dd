"""The model, and the flags -m and -t as llama.cpp spells them."""

import os
from argparse import Action, ArgumentError, ArgumentParser, Namespace
from typing import Any

from strata_core.cli import options


class _Model(Action):
    """MODEL or -m. argparse also calls a positional argument's action, with None, if it is absent."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, flag: str | None = None) -> None:
        if value is not None:
            if namespace.model is not None:
                raise ArgumentError(self, f"the model is named twice, as {namespace.model!r:.80} and {value!r:.80}")
            namespace.model = value


class _Threads(Action):
    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, flag: str | None = None) -> None:
        os.environ["STRATA_THREADS"] = str(value)


def add_model(parser: ArgumentParser, default: str = "") -> None:
    """Adds MODEL, -m and -t."""
    meaning = options.MODEL_HELP + (f" (default: {default})" if default else "")
    parser.add_argument("model", nargs="?", action=_Model, metavar="MODEL", help=meaning)
    parser.add_argument("-m", "--model", action=_Model, metavar="MODEL", help="the same as MODEL")
    parser.add_argument(
        "-t", "--threads", type=options.integer(0, 1024), action=_Threads, metavar="N", help="sets STRATA_THREADS"
    )
