"""The `strata` command: picks a command, and turns whatever stops it into one line and an exit status."""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from strata_core.cli.output import note, show
from strata_core.cli.unknown_flags import unknown_flag
from strata_core.util.errors import InputError, StrataError

# Each is a module whose docstring is its help, with `add_arguments(parser)` and `execute(arguments)`.
COMMANDS = (
    "run",
    "serve",
    "perplexity",
    "bench",
    "inspect",
    "convert",
    "profile",
    "defaults",
    "tune",
    "build",
    "doctor",
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        show(end="")  # argparse itself ignores a failure to write the help
        super().exit(status, message)


class _CommandParser(_Parser):
    """A command's parser. It refuses stray words itself, so that the error points to this command's help."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        flags = self._option_string_actions
        if problem := unknown_flag(args, flags):
            self.error(problem)
        arguments, stray = super().parse_known_args(args, namespace)
        if stray:
            advice = "; a prompt goes after -p, in quotes" if "-p" in flags else ""
            self.error(f"unrecognized arguments: {' '.join(stray):.200}{advice}")
        return arguments, stray


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def _parser() -> _Parser:
    """Builds the parser. The slow imports happen here, where Ctrl-C is caught."""
    from importlib import metadata

    parser = _Parser(prog="strata", description="Run GGUF mixture-of-experts models that don't fit in VRAM.")
    parser.add_argument("--version", action="version", version=f"strata-core {metadata.version('strata-core')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True, parser_class=_CommandParser)
    for name in COMMANDS:
        command = import_module(f"strata_core.cli.{name}")
        text = command.__doc__ or ""
        own = commands.add_parser(name, help=text.partition("\n")[0], description=text, allow_abbrev=False)
        own.set_defaults(execute=command.execute)
        command.add_arguments(own)
    return parser


@contextmanager
def _log_on_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("strata"), _Notes()
    before = logger.level, logger.propagate, logging.lastResort
    logging.lastResort = _Notes(logging.WARNING)  # other libraries' warnings may quote a file too
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a library may have given the root logger a handler, and each line would show twice
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate, logging.lastResort = before[1:]


def _flush() -> None:
    """Flushes stdout and stderr. What cannot be written is dropped, or Python would retry at exit and complain."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def _fail(cause: str, status: int = 1) -> int:
    with suppress(OSError):
        note(f"strata: error: {cause}")
    return status


def _execute_on_ranks(arguments: argparse.Namespace) -> None:
    if find_spec("torch") is None:
        raise StrataError("--distributed needs torch: pip install 'strata-core[torch]'")
    import_module("strata_core.cli.distributed").execute(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may not have all of a model's characters
    try:
        arguments = _parser().parse_args(argv)
        with _log_on_stderr():
            (_execute_on_ranks if getattr(arguments, "distributed", False) else arguments.execute)(arguments)
        return 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except StrataError as error:
        return _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except OSError as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of host memory")
    finally:
        _flush()
