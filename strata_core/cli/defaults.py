"""Show each setting's value, where it came from, and the evidence for it."""

from argparse import ArgumentParser, Namespace

from strata_core.cli import options
from strata_core.cli.output import note, show_json, show_table
from strata_core.runtime.backend import candidates
from strata_core.runtime.registry import choose_device, load_plugin
from strata_core.settings.resolve import resolve


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--arch", metavar="NAME", help="such as sm_90 or gfx1151 (default: this machine's device)")
    options.add_device(parser)
    options.add_json(parser)


def execute(arguments: Namespace) -> None:
    vendor: str | None
    if arguments.arch is None:
        plugin, device = choose_device(arguments.backend, arguments.device)
        architecture, vendor = device.architecture, plugin.name
        remark = f"{vendor} on {device.name} ({architecture})"
    else:
        architecture, vendor = arguments.arch, options.vendor(arguments)
        remark = "" if vendor else f"no table knows the architecture {architecture!r}, so it gets the generic values"
    settings = resolve(architecture, vendor)
    if vendor:
        candidates(load_plugin(vendor), settings)  # refuses an unknown kernel name, as loading would
    if remark:
        note(remark)
    if arguments.json:
        return show_json(settings.report())
    rows = ((variable, *row.values()) for variable, row in settings.report().items())
    show_table([("variable", "value", "source", "evidence"), *rows])
