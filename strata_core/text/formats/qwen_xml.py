"""Qwen's XML, as Qwen3-Coder and Qwen3.5 write a call. A value is bare text, and the tool's schema gives its type.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

import re
from collections.abc import Mapping

from strata_core.text.conversation import Tool
from strata_core.text.formats.arguments import ArgumentTags, may_start
from strata_core.text.formats.tagged import Calls, Tagged
from strata_core.text.grammar import Grammar
from strata_core.text.reply import ReplySpec

OPEN, CLOSE, FUNCTION = "<tool_call>", "</tool_call>", "<function="
_HEAD = re.compile(rf"(?:{OPEN}\s*)?{FUNCTION}([^<>\n]+)>")
_UNFINISHED_HEAD = re.compile(rf"{FUNCTION}[^<>\n]*")
_ARGUMENTS = ArgumentTags("<parameter=", (">",), "</parameter>", end=rf"</function>\s*{CLOSE}", padding="\n")


class QwenXml(Tagged):
    name = "qwen-xml"
    has_tools = True
    openers, closers = (OPEN, FUNCTION), (CLOSE,)  # Qwen3-Coder often leaves out the first tag.

    def is_used_by(self, source: str) -> bool:
        return all(tag in source for tag in (OPEN, FUNCTION, "<parameter="))

    def read_calls(self, text: str, start: int, tools: Mapping[str, Tool]) -> Calls | None:
        if not (head := _HEAD.match(text, start)):
            rest = text[start:].removeprefix(OPEN).lstrip()
            if FUNCTION.startswith(rest) or _UNFINISHED_HEAD.fullmatch(rest):
                return None
            raise ValueError("no function follows the tag")
        if not may_start(text[head.end() :], "<parameter=", "</function>"):
            raise ValueError("prose only mentions the function")
        if text.find(CLOSE, start) < 0 or not (read := _ARGUMENTS.read(text, head.end(), head[1].strip(), tools)):
            return None
        call, position = read
        return [call], text.index(CLOSE, position) + len(CLOSE)

    def call_rule(self, grammar: Grammar, opener: str, spec: ReplySpec) -> str:
        newline = grammar.literal("\n")
        functions = grammar.one_of(
            f"{grammar.literal(name + '>')} {newline} {_ARGUMENTS.rule(grammar, tool.parameters, newline)}"
            for name, tool in spec.tools.items()
        )
        head = grammar.literal("\n" + FUNCTION) if opener == OPEN else ""
        return grammar.rule(" ".join((head, functions, grammar.literal("</function>\n"), grammar.marker(CLOSE))))
