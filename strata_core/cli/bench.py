"""Time prefill and decoding, on short or long contexts.

A workload is one timed task on fixed token ids, such as decoding or reading a prompt of some length.
"""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from time import perf_counter

from strata_core.cli import options, short_flags
from strata_core.cli.loading import PendingModel, require_context
from strata_core.cli.output import show, show_json, show_table
from strata_core.cli.real_use import TRACE_STEPS, real_use_context, real_use_sequences
from strata_core.cli.workloads import DECODE_STEPS, SETS, SUMMARIES, chosen_workloads, context_needed, run_workloads
from strata_core.util.errors import InputError

_CONTEXT = 4096


def add_arguments(parser: ArgumentParser) -> None:
    parser.formatter_class = RawDescriptionHelpFormatter
    parser.epilog = "\n\n".join(
        "\n".join([f"the set {title}:", *(f"  {name:14}{SUMMARIES[name]}" for name in names)])
        for title, names in SETS.items()
    )
    short_flags.add_model(parser)
    parser.add_argument(
        "--workloads",
        type=options.listed,
        default="standard",
        metavar="LIST",
        help="workloads or sets, from those below (%(default)s)",
    )
    parser.add_argument(
        "--decode-steps",
        type=options.integer(1),
        default=DECODE_STEPS,
        metavar="N",
        help="tokens to decode; window4 takes half as many (%(default)s)",
    )
    options.add_loading(parser)
    parser.add_argument(
        "--max-context",
        "-c",
        type=options.integer(1),
        metavar="N",
        help=f"tokens to make room for ({_CONTEXT}, or more if a workload of real_use needs it)",
    )
    options.add_json(parser)


def _require_real_use(pending: PendingModel, tokens: int, is_context_given: bool) -> None:
    if (vocabulary := pending.network.vocabulary) < TRACE_STEPS:
        raise InputError(f"the workloads of real use read {TRACE_STEPS:,} ids, but the vocabulary has {vocabulary:,}")
    if not is_context_given and (trained := pending.file.integer("{arch}.context_length", tokens)) < tokens:
        raise InputError(
            f"these workloads need {tokens:,} tokens, but the model is for {trained:,}: "
            f"give --max-context {tokens} to time them anyway"
        )


def execute(arguments: Namespace) -> None:
    if arguments.model is None:
        raise InputError("give the MODEL to time")
    names = chosen_workloads(arguments.workloads)
    real_use_tokens = real_use_context(names)
    max_context = arguments.max_context or max(_CONTEXT, real_use_tokens)
    require_context(context_needed(names, arguments.decode_steps), max_context, "of these workloads")
    start = perf_counter()
    pending = PendingModel(arguments, parallel=real_use_sequences(names))
    if real_use_tokens:
        _require_real_use(pending, real_use_tokens, arguments.max_context is not None)
    with pending.load(max_context) as model:
        report = {
            "load_s": perf_counter() - start,
            "backend": ", ".join(dict.fromkeys(backend.plugin.name for backend in model.backends)),
            "device": ", ".join(backend.device.name for backend in model.backends),
            "cache_bytes": model.runner.plan.cache.nbytes,
            **run_workloads(model, names, arguments.decode_steps),
        }
    if arguments.json:
        return show_json(report)
    show(f"{report['backend']} on {report['device']}, loaded in {report['load_s']:.1f} s")
    hits = "{:.1%}" if pending.network.experts else "no experts"
    rows = [
        (name, f"{result['value']:,.1f} {result['unit']}", hits.format(result["hit_rate"]), SUMMARIES[name])
        for name, result in report["workloads"].items()
    ]
    show_table([("workload", "result", "expert hits", "what was timed"), *rows])
    if report["on_trace"]:
        show("decode followed the routing trace that is built into this timing model")
