"""Time the standard workloads: decoding, windows of four, and prompts."""

from argparse import ArgumentParser, Namespace
from time import perf_counter

from strata_core.cli import options
from strata_core.cli.loading import PendingModel, require_context
from strata_core.cli.output import show, show_json, show_table
from strata_core.cli.workloads import DECODE_STEPS, WORKLOADS, context_needed, run_workloads


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument(
        "--workloads", type=options.listed, default=WORKLOADS, metavar="LIST", help=f"some of {','.join(WORKLOADS)}"
    )
    parser.add_argument(
        "--decode-steps",
        type=options.integer(1),
        default=DECODE_STEPS,
        metavar="N",
        help="tokens to decode; window4 takes half as many (%(default)s)",
    )
    options.add_loading(parser)
    options.add_context(parser, 4096)
    options.add_json(parser)


def execute(arguments: Namespace) -> None:
    needed = context_needed(arguments.workloads, arguments.decode_steps)
    require_context(needed, arguments.max_context, "of these workloads")
    start = perf_counter()
    with PendingModel(arguments).load(arguments.max_context) as model:
        report = {
            "load_s": perf_counter() - start,
            "backend": model.backend.plugin.name,
            "device": model.backend.device.name,
            "cache_bytes": model.network.routed.plan.cache.nbytes,
            **run_workloads(model, arguments.workloads, arguments.decode_steps),
        }
    if arguments.json:
        return show_json(report)
    show(f"{report['backend']} on {report['device']}, loaded in {report['load_s']:.1f} s")
    show_table(
        (name, f"{result['value']:10,.1f} {result['unit']}", f"{result['hit_rate']:6.1%} hits")
        for name, result in report["workloads"].items()
    )
    if report["on_trace"]:
        show("decode stayed on the trace")
