"""Tables of defaults: those in arch_defaults/, and the user's tuned file, which has the same form."""

import json
import logging
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from pathlib import Path

from strata_core.settings.tunables import PREFIX, RETIRED, TUNABLES, Tunable, Value
from strata_core.util.errors import InputError
from strata_core.util.files import read_text

FORMAT_VERSION = 1
# Longer lines can hold keys that take seconds to parse, and integers that Python refuses to print.
MAX_BYTES, MAX_LINE = 1 << 18, 2000
EVIDENCE = ("measured", "reported", "untested")
HEADER_KEYS = ("version", "description", "vendor", "matches")


@dataclass(frozen=True)
class Row:
    value: Value
    evidence: str = "untested"
    note: str = ""


@dataclass(frozen=True)
class Table:
    name: str
    rows: dict[str, Row]
    description: str = ""
    vendor: str | None = None  # A vendor's table names itself here.
    matches: tuple[str, ...] = ()  # Shell patterns for further architecture names that the table serves.

    def serves(self, architecture: str) -> bool:
        return any(fnmatchcase(architecture, pattern) for pattern in (self.name, *self.matches))


@cache
def warn_once(message: str) -> None:
    logging.getLogger("strata").warning("%s", message)


def suggestion(name: str, known: Iterable[str]) -> str:
    """Suggests the nearest known name. It compares without the prefix, or every name would resemble every other."""
    bare = [other.removeprefix(PREFIX) for other in known]
    return f"the nearest name is {PREFIX}{get_close_matches(name.upper().removeprefix(PREFIX), bare, 1, 0)[0]}"


def read_table(path: Path, name: str) -> Table:
    text, where = read_text(path, MAX_BYTES), repr(str(path))
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > MAX_LINE:
            raise InputError(f"{where}: line {number} is above the limit of {MAX_LINE:,} characters")
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid TOML: {error}") from None
    if not document:
        return Table(name, {})
    try:
        return _parse_table(document, name, where)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _in_lower_case(fields: dict[str, object]) -> dict[str, object]:
    lowered: dict[str, object] = {}
    for key, value in fields.items():
        if key.lower() in lowered:
            raise InputError(f"{key!r:.60} is given twice")
        lowered[key.lower()] = value
    return lowered


def _parse_table(document: dict[str, object], name: str, where: str) -> Table:
    document = _in_lower_case(document)
    version, description, vendor, matches = (document.get(key) for key in HEADER_KEYS)
    if type(version) is not int or version < 1:
        raise InputError(f"the first line must be 'version = {FORMAT_VERSION}'")
    if version > FORMAT_VERSION:
        raise InputError(f"it has version {version}, and this release reads {FORMAT_VERSION}; upgrade strata-core")
    if not isinstance(description, str | None) or not isinstance(vendor, str | None):
        raise InputError("'description' and 'vendor' must be strings")
    if not isinstance(matches, list | None):
        raise InputError("'matches' must be a list of patterns")

    rows: dict[str, Row] = {}
    for key, fields in document.items():
        if key in HEADER_KEYS or key.upper().removeprefix(PREFIX) in RETIRED:
            continue
        tunable = TUNABLES.get(key.upper().removeprefix(PREFIX))
        if tunable is None:
            warn_once(f"{where}: row {key!r:.60} is not a tunable and is ignored; {suggestion(key, TUNABLES)}")
        elif tunable.name in rows:
            raise InputError(f"row {tunable.name} is given twice")
        else:
            rows[tunable.name] = _parse_row(tunable, fields)
    return Table(name, rows, description or "", vendor, tuple(map(str, matches or ())))


def _parse_row(tunable: Tunable, given: object) -> Row:
    row = f"row {tunable.name}"
    fields = _in_lower_case(given) if isinstance(given, dict) else {}
    if "value" not in fields:
        raise InputError(f'{row} must have the form {tunable.name} = {{ value = ..., evidence = "untested" }}')
    if unknown := fields.keys() - {"value", "evidence", "note"}:
        raise InputError(f"{row} has the field {min(unknown)!r:.60}; a row holds value, evidence and note")
    if (evidence := str(fields.get("evidence")).strip().lower()) not in EVIDENCE:
        raise InputError(f"{row} needs evidence, one of {', '.join(EVIDENCE)}")
    return Row(tunable.parse(fields["value"]), evidence, str(fields.get("note", "")))


def format_table(table: Table, remarks: Iterable[str] = ()) -> str:
    """Returns the TOML text that `read_table` reads, with the remarks as comments at its end."""

    def plain(text: str) -> str:
        return "".join(letter if letter.isprintable() else " " for letter in text)

    def fields(**given: object) -> list[str]:
        """Formats `key = value` lines. JSON's numbers, strings and lists are valid TOML too."""
        values = {key: plain(value) if isinstance(value, str) else value for key, value in given.items()}
        return [f"{key} = {json.dumps(v, ensure_ascii=False)}" for key, v in values.items() if v not in (None, "", ())]

    header = fields(version=FORMAT_VERSION, description=table.description, vendor=table.vendor, matches=table.matches)
    blocks = [header, *([f"[{name}]", *fields(**vars(row))] for name, row in table.rows.items())]
    blocks.append([f"# {plain(remark)}" for remark in remarks])
    return "\n\n".join("\n".join(lines) for lines in blocks if lines) + "\n"


@cache
def shipped_tables() -> dict[str, Table]:
    folder = Path(str(files("strata_arch_defaults")))
    return {path.stem: read_table(path, path.stem) for path in sorted(folder.glob("*.toml"))}


def generic_table() -> Table:
    """Returns the table of generic defaults, which has a row for every tunable."""
    return shipped_tables()["generic"]


def canonical(architecture: str) -> str:
    """Drops case and feature suffixes (gfx1151:xnack-, sm_90a). The result is safe in a file or variable name."""
    name = re.sub(r"[^a-z0-9]+", "_", architecture.partition(":")[0].lower()).strip("_")
    return re.sub(r"^sm_?([0-9]+)[af]?$", r"sm_\1", name)


def architecture_table(architecture: str) -> Table | None:
    tables = (table for table in shipped_tables().values() if table.vendor not in (None, table.name))
    return next((table for table in tables if table.serves(canonical(architecture))), None)


def vendor_of(architecture: str) -> str | None:
    if table := architecture_table(architecture):
        return table.vendor
    vendors = (table for table in shipped_tables().values() if table.vendor == table.name)
    return next((table.name for table in vendors if table.serves(canonical(architecture))), None)
