"""Plans memory for a machine that is described by flags, for `strata inspect`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from strata_core.cli import options
from strata_core.engine.expert_memory import ExpertMemory
from strata_core.engine.model_memory import ModelMemory
from strata_core.engine.request import parse_request
from strata_core.experts.budget import parse_budget
from strata_core.models.architectures import read_network
from strata_core.runtime.dry_run import dry_run_backend
from strata_core.runtime.host_memory import available_bytes
from strata_core.settings.tables import vendor_of
from strata_core.util.errors import InputError
from strata_core.util.sizes import format_size
from strata_core.weights.experts import find_experts
from strata_core.weights.gguf_file import ModelFile

_USUAL_GPU = "sm_89"


def _size(text: str) -> int:
    with suppress(InputError):
        if (size := parse_budget(text)).unit == "bytes":
            return int(size.amount)
    raise ArgumentTypeError(f"must be a size such as 12GiB, not {text!r:.60}")


def add_arguments(parser: ArgumentParser) -> None:
    machine = parser.add_argument_group("a machine to plan for")
    machine.add_argument("--vram", type=_size, metavar="SIZE", help="its free VRAM (default: it shares the RAM)")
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
        raise InputError(f"no table knows the architecture {architecture!r:.60}")
    ram, request = available_bytes() if arguments.ram is None else arguments.ram, options.memory_request(arguments)
    with dry_run_backend(architecture, arguments.vram, ram) as backend:
        if whole_model:
            plan = ModelMemory(backend, read_network(file), request, arguments.max_context).plan
        else:
            plan = ExpertMemory(backend, find_experts(file), request).plan
        return {
            "for": "load" if whole_model else "open_experts",
            "summary": plan.lines(),
            "prompt_chunk": plan.chunk,
            "prompt_headroom_bytes": plan.headroom,
            "cache_bytes": plan.cache.nbytes,
            "cache_slots": plan.cache.slots,
            "max_context": plan.context.tokens if plan.context else 0,
            "kv_cache_bytes": plan.context.pages * plan.context.page_bytes if plan.context else 0,
            "ssd_streaming": plan.host_cache is not None,
            "host_cache_bytes": plan.host_cache.nbytes if plan.host_cache else 0,
            "device_bytes": dict(backend.memory.taken().most_common()),
            "pinned_bytes": dict(backend.memory.taken(pinned=True).most_common()),
        }


def rows(plan: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for index, line in enumerate(plan["summary"]):
        yield "" if index else f"plan for {plan['for']}", line
    for label, taken in ("on the device", plan["device_bytes"]), ("pinned in RAM", plan["pinned_bytes"]):
        yield label, format_size(sum(taken.values()))
        yield from (("", f"{format_size(nbytes):>12}  {purpose}") for purpose, nbytes in taken.items())
