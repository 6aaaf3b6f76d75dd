"""Gives each tunable its value: generic < vendor < architecture < tuned file < environment < argument."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from strata_core.settings import tables
from strata_core.settings.tables import Row, Table
from strata_core.settings.tunables import OTHER_VARIABLES, PREFIX, RETIRED, TUNABLES, Flag, Tunable, Value
from strata_core.util.errors import InputError
from strata_core.util.files import expanded


@dataclass(frozen=True)
class Setting:
    value: Value
    source: str
    evidence: str


@dataclass(frozen=True)
class Settings:
    """The value of every tunable, by its name without the STRATA_ prefix."""

    chosen: Mapping[str, Setting]

    def flag(self, name: str) -> bool:
        return bool(self.integer(name))

    def integer(self, name: str) -> int:
        return int(self.chosen[name].value)

    def text(self, name: str) -> str:
        return str(self.chosen[name].value)

    def report(self) -> dict[str, dict[str, Value]]:
        return {
            PREFIX + name: {"value": setting.value, "source": setting.source, "evidence": setting.evidence}
            for name, setting in self.chosen.items()
        }


def resolve(
    architecture: str,
    vendor: str | None = None,
    overrides: Mapping[str, object] | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    """Returns the settings for an architecture, whose name gives the default `vendor`. None overrides nothing."""
    environ = {name: text.strip() for name, text in environ.items() if text.strip()}
    _warn_of_unknown_variables(architecture, environ)
    layers = [
        *_default_tables(architecture, vendor, environ),
        _tuned_table(architecture, environ),
        _environment_table(environ),
        _argument_table(overrides or {}),
    ]
    chosen = {name: Setting(row.value, t.name, row.evidence) for t in layers for name, row in t.rows.items()}
    return Settings({name: chosen[name] for name in TUNABLES})


def tuned_path(architecture: str, environ: Mapping[str, str] = os.environ) -> Path:
    folder = environ.get("XDG_CONFIG_HOME") or f"{environ.get('HOME') or '~'}/.config"
    path = environ.get("STRATA_TUNED", "").strip() or f"{folder}/strata/{tables.canonical(architecture)}.toml"
    return expanded(path)


def _switch(table: str) -> Tunable:
    return Tunable(f"{table.upper()}_DEFAULTS", Flag(), f"Use the {table} table.")


def _default_tables(architecture: str, vendor: str | None, environ: Mapping[str, str]) -> Iterator[Table]:
    def is_on(name: str) -> bool:
        switch = _switch(name)
        return bool(switch.parse(environ.get(switch.variable, 1)))

    yield tables.generic_table()
    table = tables.shipped_tables().get((vendor or tables.vendor_of(architecture) or "").lower())
    if table and is_on(table.name):
        yield table
    # A table that matches several architectures can be switched off by the device's name as well as by its own.
    table = tables.architecture_table(architecture)
    if table and is_on(table.name) and is_on(tables.canonical(architecture)):
        yield table


def _tuned_table(architecture: str, environ: Mapping[str, str]) -> Table:
    path = tuned_path(architecture, environ)
    if os.path.exists(path):  # noqa: PTH110  (pathlib's raises where a folder cannot be searched)
        return tables.read_table(path, "tuned file")
    if "STRATA_TUNED" in environ:
        tables.warn_once(f"STRATA_TUNED names {str(path)!r}, which does not exist")
    return Table("tuned file", {})


def _environment_table(environ: Mapping[str, str]) -> Table:
    given = (tunable for tunable in TUNABLES.values() if tunable.variable in environ)
    return Table("environment", {tunable.name: Row(tunable.parse(environ[tunable.variable])) for tunable in given})


def _argument_table(overrides: Mapping[str, object]) -> Table:
    rows = {}
    for name, given in overrides.items():
        tunable = TUNABLES.get(name.upper().removeprefix(PREFIX))
        if tunable is None:
            raise InputError(f"{name!r} is not a tunable; {tables.suggestion(name, TUNABLES)}")
        if given is not None:
            rows[tunable.name] = Row(tunable.parse(given))
    return Table("argument", rows)


def _is_ignored(variable: str) -> bool:
    return variable.startswith("STRATA_TEST_") or variable.removeprefix(PREFIX) in RETIRED


def _warn_of_unknown_variables(architecture: str, environ: Mapping[str, str]) -> None:
    switchable = [name for name, table in tables.shipped_tables().items() if table.vendor]
    known = [
        *(tunable.variable for tunable in TUNABLES.values()),
        *(variable for variable in OTHER_VARIABLES if variable.isidentifier()),
        *(_switch(name).variable for name in (*switchable, tables.canonical(architecture))),
    ]
    for name in environ:
        if name.upper().startswith(PREFIX) and name not in known and not _is_ignored(name):
            tables.warn_once(f"{name!r} is not a setting and is ignored; {tables.suggestion(name, known)}")
