"""Plans memory for a machine that is described by flags, for `strata inspect`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from strata_core.cli import options
from strata_core.engine.expert_memory import ExpertMemory
from strata_core.engine.memory_plan import MemoryPlan
from strata_core.engine.model_memory import ModelMemory
from strata_core.engine.pipeline import plan_stages
from strata_core.engine.request import parse_request
from strata_core.engine.stage import Stage
from strata_core.engine.stage_plan import joined_plan, plan_lines
from strata_core.engine.stage_queue import LocalCaller
from strata_core.experts.budget import parse_budget
from strata_core.models.architectures import read_network
from strata_core.runtime.backend import Backend
from strata_core.runtime.dry_run import dry_run_backend
from strata_core.runtime.host_memory import available_bytes
from strata_core.runtime.registry import MAX_STAGES
from strata_core.settings.tables import vendor_of
from strata_core.util.errors import InputError
from strata_core.util.sizes import format_size
from strata_core.weights.experts import find_experts
from strata_core.weights.gguf_file import ModelFile

_USUAL_GPU = "sm_89"
# The JSON keeps the released keys, and the table uses the words of docs/memory.md.
_LABELS = {
    "work space": "prompt headroom",
    "rotations": "RoPE's tables",
    "cache records": "the expert cache's bookkeeping",
    "tables on their way": "buffers for small copies",
}


def _size(text: str) -> int:
    with suppress(InputError):
        if (size := parse_budget(text)).unit == "bytes":
            return int(size.amount)
    raise ArgumentTypeError(f"must be a size such as 12GiB, not {text!r:.60}")


def _sizes(text: str) -> list[int]:
    if text.count(",") >= MAX_STAGES:
        raise ArgumentTypeError(f"a model runs on at most {MAX_STAGES} devices")
    return [_size(each) for each in text.split(",")]


def add_arguments(parser: ArgumentParser) -> None:
    machine = parser.add_argument_group("a machine to plan for")
    machine.add_argument(
        "--vram",
        type=_sizes,
        metavar="SIZE",
        help="its free VRAM, or each GPU's as 16GiB,16GiB (default: it shares the RAM)",
    )
    machine.add_argument("--ram", type=_size, metavar="SIZE", help="its available RAM (default: this machine's)")
    machine.add_argument("--arch", metavar="NAME", help=f"its architecture (default: {_USUAL_GPU}, or the CPU's)")
    options.add_memory(parser)
    options.add_context(parser)


def is_wanted(arguments: Namespace) -> bool:
    is_described = any(given is not None for given in (arguments.vram, arguments.ram, arguments.arch))
    has_options = options.memory_request(arguments) != parse_request() or arguments.max_context is not None
    if has_options and not is_described:
        raise InputError("a plan needs a machine: describe one with --vram or --ram")
    return is_described


def forecast(file: ModelFile, arguments: Namespace, whole_model: bool) -> dict[str, Any]:
    """Returns the memory plan from a dry run of `load` if `whole_model`, or else of `open_experts`."""
    architecture = arguments.arch or ("cpu" if arguments.vram is None else _USUAL_GPU)
    if arguments.arch and vendor_of(architecture) is None:
        raise InputError(f"no table knows the architecture {architecture!r:.60}: give one like sm_89, gfx1100 or xe2")
    ram, request = available_bytes() if arguments.ram is None else arguments.ram, options.memory_request(arguments)
    with ExitStack() as stack:
        backends = [
            stack.enter_context(dry_run_backend(architecture, vram, ram, index))
            for index, vram in enumerate(arguments.vram or [None])
        ]
        if len(backends) > 1:  # only a whole model is divided, so any other file gets its refusal
            networks = [read_network(file) for _ in backends]
            callers = [LocalCaller(Stage(*each)) for each in zip(backends, networks, strict=True)]
            plans = plan_stages(callers, networks[0], request, arguments.max_context, drafts=False)
            stages = [
                {"layers": list(plan.layers), **_report(plan.memory, [backend])}
                for plan, backend in zip(plans, backends, strict=True)
            ]
            summary = list(plan_lines([replace(plan, device=f"GPU {index}") for index, plan in enumerate(plans)]))
            return {"for": "load", "summary": summary, **_report(joined_plan(plans), backends), "stages": stages}
        if whole_model:
            plan = ModelMemory(backends[0], read_network(file), request, arguments.max_context).plan
        else:
            plan = ExpertMemory(backends[0], find_experts(file), request).plan
        return {"for": "load" if whole_model else "open_experts", "summary": plan.lines(), **_report(plan, backends)}


def _report(plan: MemoryPlan, backends: Sequence[Backend]) -> dict[str, Any]:
    def taken(pinned: bool) -> dict[str, int]:
        return dict(sum((backend.memory.taken(pinned) for backend in backends), Counter[str]()).most_common())

    return {
        "prompt_chunk": plan.chunk,
        "prompt_headroom_bytes": plan.headroom,
        "cache_bytes": plan.cache.nbytes,
        "cache_slots": plan.cache.slots,
        "max_context": plan.context.tokens if plan.context else 0,
        "kv_cache_bytes": plan.context.pages * plan.context.page_bytes if plan.context else 0,
        "ssd_streaming": plan.host_cache is not None,
        "host_cache_bytes": plan.host_cache.nbytes if plan.host_cache else 0,
        "dense_layers_in_ram": plan.layers_in_ram,
        "device_bytes": taken(pinned=False),
        "pinned_bytes": taken(pinned=True),
    }


def rows(plan: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for index, line in enumerate(plan["summary"]):
        yield "" if index else f"plan for {plan['for']}", line
    devices = [(f"on GPU {index}", stage["device_bytes"]) for index, stage in enumerate(plan.get("stages", ()))]
    for label, taken in (
        *(devices or [("on the device", plan["device_bytes"])]),
        ("pinned in RAM", plan["pinned_bytes"]),
    ):
        yield label, format_size(sum(taken.values()))
        for purpose, nbytes in taken.items():
            yield "", f"{format_size(nbytes):>12}  {_LABELS.get(purpose, purpose)}"
