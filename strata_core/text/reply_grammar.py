"""Chooses the grammar for a reply, and says which part of the request is at fault if it cannot be compiled."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from strata_core.text.conversation import Conversation, Tool
from strata_core.text.formats.base import Format
from strata_core.text.grammar import Grammar
from strata_core.text.matcher import GrammarCompiler
from strata_core.text.reply import ReplySpec
from strata_core.util.errors import ParameterError


def needs_grammar(conversation: Conversation, spec: ReplySpec) -> bool:
    some_are_barred = 0 < len(spec.tools) < len(conversation.tools)
    return not spec.allows_prose or some_are_barred or any(tool.strict for tool in spec.tools.values())


def compile_reply(compiler: GrammarCompiler, format: Format, control_ids: Mapping[str, int], spec: ReplySpec) -> Any:
    """Returns a matcher at the start of the reply."""

    def compile(spec: ReplySpec, param: str, what: str) -> Any:
        grammar = Grammar(control_ids)
        try:
            prefill = spec.prefill.lstrip() if spec.stage == "answer" else ""
            return compiler.compile(grammar.lark(format.reply_rule(grammar, spec)), prefill)
        except ValueError as error:
            raise ParameterError(f"{what}: {error}", param) from None

    tools = {name: _taking_an_object(tool) for name, tool in spec.tools.items()}
    loose = {name: tool if tool.strict else Tool(name, parameters={"type": "object"}) for name, tool in tools.items()}
    # A forced call is of no use with the wrong arguments, so if it can, it follows even a schema that is not strict.
    for attempt in (tools, loose) if spec.must_call else (loose,):
        with contextlib.suppress(ParameterError):
            return compile(replace(spec, tools=attempt), "tools", "")

    fresh = replace(spec, stage="undecided", prefill="")
    if spec.json_schema is not None:
        compile(replace(fresh, tools={}, must_call=False), "response_format", "the reply's schema is not supported")
    for name, tool in tools.items():
        if tool.strict:
            alone = replace(fresh, tools={name: tool}, must_call=True)
            compile(alone, "tools", f"the schema of the strict tool {name!r} is not supported")
    compile(replace(fresh, tools=loose), "tools", "the schemas are too large together")
    return compile(replace(spec, tools=loose), "messages", "the last message cannot be continued as the request asks")


def _taking_an_object(tool: Tool) -> Tool:
    """Left open, a schema would let a model invent parameters, and the empty one would match any JSON value."""
    closed = {"additionalProperties": False} if "properties" in tool.parameters else {}
    return replace(tool, parameters=closed | tool.parameters | {"type": "object"})
