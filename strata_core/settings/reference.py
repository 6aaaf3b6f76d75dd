"""Generates the Markdown tables of variables that end docs/settings.md."""

from strata_core.settings.tables import generic_table
from strata_core.settings.tunables import OTHER_VARIABLES, TUNABLES


def reference() -> str:
    generic = generic_table().rows
    lines = ["| Variable | Values | Generic | Meaning |", "|---|---|---|---|"]
    for name, tunable in TUNABLES.items():
        lines.append(f"| `{tunable.variable}` | {tunable.accepts} | {generic[name].value} | {tunable.meaning} |")
    lines += ["", "| Other variable | Meaning |", "|---|---|"]
    lines += [f"| `{variable}` | {meaning} |" for variable, meaning in OTHER_VARIABLES.items()]
    return "\n".join(lines)
