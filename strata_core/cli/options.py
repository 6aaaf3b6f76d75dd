"""The options that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from strata_core.engine.context_plan import MAX_CONTEXT
from strata_core.engine.engine import DRAFTS
from strata_core.engine.file_sampling import file_sampling
from strata_core.engine.request import KV_TYPES, Request, parse_request
from strata_core.engine.sampler import Sampling
from strata_core.runtime.registry import load_plugin, parse_devices
from strata_core.settings.tables import shipped_tables, vendor_of
from strata_core.util.errors import InputError
from strata_core.weights.types import TYPES, QuantType, quant_type

MODEL_HELP = "a GGUF file, any of its shards, their folder, or owner/repo:QUANT on Hugging Face"


def integer(least: int, most: int = MAX_CONTEXT) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or len(text) > 18 or not least <= int(text) <= most:
            raise ArgumentTypeError(f"must be an integer from {least} to {most:,}, not {text!r:.60}")
        return int(text)

    return parse


def word(text: str) -> str:
    return text.strip().lower()


def listed(text: str) -> list[str]:
    """Splits a list at commas or spaces."""
    if items := text.replace(",", " ").split():
        return items
    raise ArgumentTypeError("the list is empty")


def quant_types(names: list[str]) -> list[QuantType]:
    if [name.lower() for name in names] == ["all"]:
        return list(TYPES.values())
    return list(dict.fromkeys(map(quant_type, names)))


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="report in JSON")


def _devices(text: str) -> str:
    try:
        if word(text) != "all":
            parse_devices("auto", text)
    except InputError as error:
        raise ArgumentTypeError(str(error)) from None
    return text


def add_device(parser: ArgumentParser, several: bool = False) -> None:
    parser.add_argument(
        "--backend", type=word, default="auto", metavar="NAME", help="auto, cpu, cuda, rocm, sycl, or a plugin"
    )
    if not several:
        parser.add_argument("--device", type=integer(0, 9999), metavar="N", help="its number in `strata doctor`")
        return
    meaning = "its number in `strata doctor`; 0,1 or cuda:0,cpu:0 or all divides the layers between several"
    parser.add_argument("--device", type=_devices, metavar="N", help=meaning)
    parser.add_argument("--distributed", action="store_true", help="under torchrun, give each rank some of the layers")
    parser.set_defaults(ranks=())  # the other ranks' stages


def add_memory(parser: ArgumentParser) -> None:
    memory = parser.add_argument_group("memory")
    memory.add_argument(
        "--expert-cache",
        "--ssd-streaming-cache-experts",
        default="auto",
        metavar="SIZE",
        help="auto, a number of slots, a size such as 4GiB, or a share such as 25%% (default: auto)",
    )
    memory.add_argument(
        "--prefill", default="auto", metavar="N", help="tokens in a prefill chunk: auto, auto:N for at most N, or N"
    )
    memory.add_argument(
        "--ssd-streaming",
        action=BooleanOptionalAction,
        help="read experts from the disk (default: if they do not fit in RAM)",
    )
    memory.add_argument(
        "--host-cache", default="auto", metavar="SIZE", help="RAM for experts read from the disk; a size turns that on"
    )
    memory.add_argument(
        "--kv",
        type=word,
        choices=KV_TYPES,
        default=KV_TYPES[0],
        help="the KV cache's type; int8 is smaller, and lossy",
    )


def memory_request(arguments: Namespace) -> Request:
    return parse_request(
        arguments.expert_cache, arguments.prefill, arguments.ssd_streaming, arguments.host_cache, arguments.kv
    )


def add_loading(parser: ArgumentParser) -> None:
    add_device(parser, several=True)
    add_memory(parser)
    parser.add_argument("--warm-from", metavar="FILE", help="fill the cache from a profile or a hotlist")
    parser.add_argument("--expert-profile", metavar="FILE", help="record this run's routing as a profile")


def add_draft(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--draft",
        type=word,
        choices=DRAFTS,
        default="off",
        help="draft tokens by lookup in earlier text, or with the model's MTP head; the answer is the same",
    )
    parser.add_argument("--draft-model", metavar="FILE", help="draft with the MTP head in this GGUF file")


def _context(text: str) -> int | None:
    """Parses --max-context, which is None for auto. llama.cpp spells that as 0."""
    try:
        return None if word(text) in ("auto", "0") else integer(1)(text)
    except ArgumentTypeError:
        raise ArgumentTypeError(f"must be an integer from 1 to {MAX_CONTEXT:,}, or auto, not {text!r:.60}") from None


def add_context(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--max-context",
        "-c",
        type=_context,
        metavar="N",
        help="most tokens of a prompt and its answer (auto: the model's own, as far as memory allows)",
    )


_SAMPLING = {
    "temperature": (float, "0 always takes the likeliest token"),
    "top_k": (int, "keep this many tokens; 0 keeps all"),
    "top_p": (float, "keep the fewest tokens that hold this share of the probability"),
    "min_p": (float, "keep tokens at least this likely, relative to the likeliest"),
    "repeat_penalty": (float, "above 1, the last 64 tokens become less likely"),
    "presence_penalty": (float, "above 0, tokens that are already in the answer become less likely"),
    "frequency_penalty": (float, "like --presence-penalty, but for each occurrence"),
}


def add_sampling(parser: ArgumentParser, title: str, defaults: Sampling) -> None:
    group = parser.add_argument_group(title, "Settings in the model's file replace these defaults.")
    parser.set_defaults(default_sampling=defaults)
    for name, (kind, meaning) in _SAMPLING.items():
        flag, default = f"--{name.replace('_', '-')}", getattr(defaults, name)
        group.add_argument(flag, type=kind, metavar="X", help=f"{meaning} ({default})")
    group.add_argument("--seed", type=int, metavar="N", help="makes an answer repeatable")


def sampling(arguments: Namespace, metadata: Mapping[str, Any]) -> Sampling:
    """Takes each setting from its flag, or else from the model's file, or else from the command's defaults."""
    given = {name: value for name in (*_SAMPLING, "seed") if (value := getattr(arguments, name)) is not None}
    return replace(file_sampling(metadata, arguments.default_sampling), **given)


def check_sampling(arguments: Namespace) -> None:
    """Refuses a flag's value before the model is looked for, which may mean a long download."""
    sampling(arguments, {})


def vendor(arguments: Namespace) -> str | None:
    """Returns the backend that goes with --arch: the one named, or else the one that the tables give."""
    if arguments.device is not None:
        raise InputError("--arch stands in for a device, so it cannot go with --device")
    name, own = arguments.backend, vendor_of(arguments.arch)
    if name == "auto":
        return own
    if own not in (None, name) and name in shipped_tables():  # another's plugin may serve any architecture
        raise InputError(f"the architecture {arguments.arch!r} is for the {own} backend, not for {name}")
    return load_plugin(name).name
