"""Compile a backend's kernels now, instead of at their first use."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from time import perf_counter

from strata_core.cli import options
from strata_core.cli.output import show_json, show_table
from strata_core.models.architectures import ARCHITECTURES, read_network
from strata_core.runtime.builder import BINDING, UNTYPED, Builder
from strata_core.runtime.registry import load_plugin, open_backend
from strata_core.runtime.self_check import build_and_check
from strata_core.settings import tables
from strata_core.settings.resolve import resolve
from strata_core.util.errors import InputError
from strata_core.weights.experts import find_experts
from strata_core.weights.hub import open_model
from strata_core.weights.types import QuantType

_USUAL_TYPES = ["F32", "Q8_0", "Q4_K", "Q6_K"]  # all that Q8_0 and Q4_K_M files need
_USUAL_SUBGROUP = 32


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="compile the types that this GGUF model uses")
    parser.add_argument(
        "--types", type=options.listed, metavar="LIST", help=f"types, or all (with no MODEL: {','.join(_USUAL_TYPES)})"
    )
    parser.add_argument("--arch", metavar="NAME", help="compile for this, such as sm_90 or gfx1151, with no device")
    options.add_device(parser)
    options.add_json(parser)


def _types(arguments: Namespace) -> list[QuantType]:
    if arguments.model is None:
        return options.quant_types(arguments.types or _USUAL_TYPES)
    named = options.quant_types(arguments.types or [])
    with open_model(arguments.model) as file:
        used = read_network(file).types if file.architecture in ARCHITECTURES else find_experts(file).types
    return list(dict.fromkeys([*used, *named]))


def _report(builder: Builder | None, units: list[str], build: Callable[[], None]) -> dict[str, object]:
    """Runs `build`, and reports which libraries it compiled. A plugin that is all Python has no builder."""
    present = [unit for unit in units if builder and builder.is_built(unit)]
    start = perf_counter()
    build()
    return {
        "folder": builder and str(builder.folder),
        "compiled": [unit for unit in units if builder and unit not in present],
        "present": present,
        "seconds": round(perf_counter() - start, 2),
    }


def execute(arguments: Namespace) -> None:
    types = _types(arguments)
    units = [BINDING, UNTYPED, *(kind.name for kind in types)]
    if arguments.arch is None:
        with open_backend(arguments.backend, arguments.device) as backend:
            plugin, architecture = backend.plugin, backend.device.architecture
            built = _report(backend.builder, units, lambda: build_and_check(backend, types))
    else:
        architecture = tables.canonical(arguments.arch)
        if not (vendor := options.vendor(arguments)):
            raise InputError(f"no table knows the architecture {arguments.arch!r}: name its backend with --backend")
        plugin = load_plugin(vendor)
        toolchain = plugin.toolchain(architecture, resolve(architecture, vendor).integer("SUBGROUP") or _USUAL_SUBGROUP)
        builder = Builder(toolchain) if toolchain else None
        built = _report(builder, units, lambda: builder.build(units) if builder else None)

    report = {"backend": plugin.name, "architecture": architecture, **built}
    if arguments.json:
        return show_json(report)
    lists = {name: ", ".join(value) or "nothing" for name, value in report.items() if isinstance(value, list)}
    show_table((name, value) for name, value in (report | lists).items() if value is not None)
