"""Time other kernel settings on this device, and save the faster ones in your tuned file."""

import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from time import perf_counter

from strata_core.cli import options
from strata_core.cli.output import note, show, show_json, without_plans
from strata_core.runtime.registry import choose_device, open_backend
from strata_core.runtime.self_check import build_and_check
from strata_core.settings import tables
from strata_core.settings.resolve import resolve, tuned_path
from strata_core.settings.tables import Row, Table
from strata_core.settings.tunables import PREFIX, TUNABLES
from strata_core.tuning.search import GPU_KNOBS, Knob, OutOfTimeError, Search, Trial, cpu_knobs
from strata_core.tuning.stand_in import Widths, write_stand_in
from strata_core.util.errors import InputError
from strata_core.util.files import expanded
from strata_core.util.writing import Target, naming_failures
from strata_core.weights.hub import open_model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help=f"tune for this model's widths and types (default: {Widths.name})"
    )
    parser.add_argument(
        "--seconds", type=options.integer(1), default=120, metavar="N", help="stop after this long (%(default)s)"
    )
    parser.add_argument("--only", type=options.listed, metavar="LIST", help="try just these settings")
    parser.add_argument("--output", type=Path, metavar="FILE", help="the table to write (default: your tuned file)")
    options.add_device(parser)
    options.add_json(parser)


def _knobs(offered: Sequence[Knob], only: Sequence[str] | None) -> list[Knob]:
    known = {knob.name: knob for knob in offered}
    names = [name.upper().removeprefix(PREFIX) for name in only or known]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"--only takes some of {', '.join(known)}, not {unknown[0]!r:.60}")
    return [knob for name, knob in known.items() if name in names]


def _table_in(path: Path) -> Table:
    return tables.read_table(path, "") if path.exists() else Table("", {})


def _target(path: Path) -> Target:
    """Returns the output file. It accepts any existing file, since `_table_in` validates the whole of that."""
    with naming_failures(path):
        expanded(path).parent.mkdir(parents=True, exist_ok=True)
    return Target(path, lambda _: True, "")


def execute(arguments: Namespace) -> None:
    plugin, device = choose_device(arguments.backend, arguments.device)
    knobs = _knobs(cpu_knobs() if plugin.name == "cpu" else GPU_KNOBS, arguments.only)
    settings, widths = resolve(device.architecture, plugin.name), Widths()
    if arguments.model is not None:
        with open_model(arguments.model) as file:
            widths = Widths.of(file)
    own = tuned_path(device.architecture)
    target = _target(arguments.output or own)
    earlier = _table_in(target.path)
    rows = earlier.rows | _table_in(own).rows  # the trials are made with the tuned file's in force
    for knob in [knob for knob in knobs if settings.chosen[knob.name].source == "environment"]:
        note(f"{PREFIX}{knob.name} is set, so it is not tried")
        knobs.remove(knob)

    note(f"tuning {plugin.name} on {device.name} ({device.architecture}) for up to {arguments.seconds} s")
    note(f"each line is one trial, on random weights with the widths of {widths.name}")
    open_with, trials, is_complete = partial(open_backend, plugin.name, device.index), list[Trial](), True
    with open_with({}) as backend:
        build_and_check(backend, widths.types)
    start = perf_counter()
    with tempfile.TemporaryDirectory(prefix="strata-") as folder, without_plans():
        search = Search(open_with, stand_in := Path(folder, "stand-in.gguf"), widths.types, arguments.seconds)
        with naming_failures(stand_in):
            write_stand_in(widths, stand_in)
        try:
            for trial in search.trials(knobs):
                note(str(trial))
                trials.append(trial)
        except OutOfTimeError:
            is_complete = False
            note("time ran out before every setting was tried: raise --seconds, or name the rest with --only")

    kept = [trial for trial in trials if trial.is_kept]
    for trial in kept:
        evidence = (
            f"{trial.speeds} against {trial.shown(trial.against)}, on {device.name} with the widths of {widths.name}."
        )
        rows[trial.name] = Row(trial.value, "measured", evidence)
    table = Table(
        "", {name: rows[name] for name in TUNABLES if name in rows}, device.name, plugin.name, earlier.matches
    )
    if is_written := bool(kept or arguments.output):
        target.write(tables.format_table(table, [f"strata tune, widths of {widths.name}", *map(str, trials)]).encode())

    changes, seconds = {PREFIX + trial.name: trial.value for trial in kept}, round(perf_counter() - start, 1)
    if arguments.json:
        report = {"backend": plugin.name, "device": device.name, "architecture": device.architecture}
        outcome = {"file": str(target.path), "seconds": seconds, "complete": is_complete, "changes": changes}
        return show_json(report | outcome | {"written": is_written, "trials": list(map(asdict, trials))})
    show("\n".join(f"{name}={value}" for name, value in changes.items()) or "no setting is changed")
    ending = f"wrote {target.path}" if is_written else "nothing was written"
    show(f"{len(trials)} trial{'s' * (len(trials) != 1)} in {seconds:.0f} s; {ending}")
