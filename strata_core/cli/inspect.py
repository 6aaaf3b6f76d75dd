"""Describe a GGUF file, say whether it is supported, and plan its memory for any machine. It touches no device."""

import math
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

from strata_core.cli import forecast, options
from strata_core.cli.output import show, show_json, show_table
from strata_core.models.architectures import WITH_MTP, read_network
from strata_core.text.chat import TEMPLATE_KEY, has_chat_template
from strata_core.text.formats import format_of
from strata_core.util.errors import StrataError
from strata_core.util.sizes import format_size
from strata_core.weights.experts import ExpertSet, find_experts
from strata_core.weights.gguf_file import ModelFile
from strata_core.weights.hub import open_model
from strata_core.weights.mtp_file import find_mtp_file, mtp_block


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument("--tensors", action="store_true", help="also list every tensor")
    forecast.add_arguments(parser)
    options.add_json(parser)


def _describe_experts(experts: ExpertSet) -> dict[str, Any]:
    return {
        "layers": len(experts.layers),
        "count": experts.count,
        "top_k": experts.top_k,
        "hidden": experts.hidden,
        "width": experts.width,
        "activations": sorted({layer.activation for layer in experts.layers.values()}),
        "bytes": experts.nbytes,
        "expert_bytes": sorted({layer.nbytes for layer in experts.layers.values()}),
    }


def _describe_template(file: ModelFile) -> dict[str, Any] | None:
    if not has_chat_template(file.metadata):
        return None
    format = format_of(source := file.metadata[TEMPLATE_KEY])
    return {"tool_calls": format.name if format.has_tools else None, "reasoning": format.has_reasoning(source)}


def _describe_draft_head(file: ModelFile) -> dict[str, Any] | None:
    head = file if mtp_block(file) is not None else find_mtp_file(file)
    return None if head is None else {"file": str(head.path), "supported": file.architecture in WITH_MTP}


def _describe(file: ModelFile) -> dict[str, Any]:
    tensors, by_type = file.tensors.values(), Counter[str]()
    for tensor in tensors:
        by_type[tensor.type_name] += tensor.nbytes
    refusals: dict[str, str | None] = {"load": None, "open_experts": None}
    experts = None
    try:
        read_network(file)
    except StrataError as error:
        refusals["load"] = str(error)
    try:
        experts = _describe_experts(find_experts(file))
    except StrataError as error:
        refusals["open_experts"] = str(error)
    context = file.metadata.get(f"{file.architecture}.context_length")
    return {
        "architecture": file.architecture,
        "context_length": context if type(context) is int else None,
        "chat_template": _describe_template(file),
        "draft_head": _describe_draft_head(file),
        "shards": [str(shard.path) for shard in file.shards],
        "file_bytes": sum(shard.nbytes for shard in file.shards),
        "tensor_count": len(tensors),
        "parameters": sum(math.prod(tensor.shape) for tensor in tensors),
        "tensor_bytes": by_type.total(),
        "types": dict(by_type.most_common()),
        "experts": experts,
        "support": {name: {"supported": why is None, "reason": why} for name, why in refusals.items()},
    }


def _rows(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    first, *others = report["shards"]
    yield "file", f"{first}, the first of {len(others) + 1} shards" if others else first
    yield "architecture", report["architecture"]
    if report["context_length"]:
        yield "context", f"{report['context_length']:,} tokens"
    if template := report["chat_template"]:
        calls = f"tool calls as {template['tool_calls']}" if template["tool_calls"] else "no known form of tool call"
        yield "chat template", calls + (", with reasoning" if template["reasoning"] else "")
    else:
        yield "chat template", "none"
    if head := report["draft_head"]:
        yield (
            "draft head",
            f"MTP, in {head['file']}" + ("" if head["supported"] else "; not used for this architecture"),
        )
    size = format_size(report["file_bytes"])
    yield "size", f"{size}: {report['parameters']:,} weights in {report['tensor_count']:,} tensors"
    yield "types", ", ".join(f"{name} {format_size(nbytes)}" for name, nbytes in report["types"].items())
    if experts := report["experts"]:
        yield "experts", "{count} in each of {layers} layers, {top_k} for a token".format_map(experts)
        yield "", "hidden {hidden}, width {width}, ".format_map(experts) + " and ".join(experts["activations"])
        each = " or ".join(map(format_size, experts["expert_bytes"]))
        yield "", f"{each} each, {format_size(experts['bytes'])} in all"
        yield "other tensors", format_size(report["tensor_bytes"] - experts["bytes"])
    for name, support in report["support"].items():
        yield name, "supported" if support["supported"] else f"no: {support['reason']}"
    if "plan" in report:
        yield from forecast.rows(report["plan"])


def execute(arguments: Namespace) -> None:
    wants_plan = forecast.is_wanted(arguments)
    with open_model(arguments.model) as file:
        report = _describe(file)
        if wants_plan:
            report["plan"] = forecast.forecast(file, arguments, report["support"]["load"]["supported"])
        if arguments.tensors:
            report["tensors"] = [
                {"name": tensor.name, "type": tensor.type_name, "shape": list(tensor.shape), "bytes": tensor.nbytes}
                for tensor in file.tensors.values()
            ]
    if arguments.json:
        return show_json(report)
    show_table(_rows(report))
    if arguments.tensors:
        show()
        show_table((t["name"], t["type"], t["shape"], format_size(t["bytes"])) for t in report["tensors"])
