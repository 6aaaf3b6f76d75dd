"""MiniMax-M2's XML, in which one block holds all of a turn's calls.

<minimax:tool_call>
<invoke name="weather">
<parameter name="city">Oslo</parameter>
</invoke>
</minimax:tool_call>
"""

import re
from collections.abc import Mapping

from strata_core.text.conversation import Tool
from strata_core.text.formats.arguments import ArgumentTags, may_start
from strata_core.text.formats.tagged import Calls, Tagged
from strata_core.text.grammar import Grammar
from strata_core.text.reply import ReplySpec

OPEN, CLOSE = "<minimax:tool_call>", "</minimax:tool_call>"
INVOKE, END_INVOKE = '<invoke name="', "</invoke>"
_HEAD = re.compile(rf'\s*{INVOKE}([^<>"\n]+)">')
_ARGUMENTS = ArgumentTags('<parameter name="', ('">',), "</parameter>", end=rf"{END_INVOKE}\s*(?:{INVOKE}|{CLOSE})")


class MiniMax(Tagged):
    name = "minimax"
    has_tools = True
    openers, closers = (OPEN,), (CLOSE,)

    def is_used_by(self, source: str) -> bool:
        return OPEN in source and INVOKE in source

    def read_calls(self, text: str, start: int, tools: Mapping[str, Tool]) -> Calls | None:
        calls, position = [], start + len(OPEN)
        if not may_start(text[position:], INVOKE):
            raise ValueError("prose only mentions the tag")
        if text.find(CLOSE, position) < 0:
            return None
        while head := _HEAD.match(text, position):
            if not (read := _ARGUMENTS.read(text, head.end(), head[1], tools)):
                return None
            calls.append(read[0])
            position = text.index(END_INVOKE, read[1]) + len(END_INVOKE)
        is_closed = text[position:].lstrip().startswith(CLOSE)
        return (calls, text.index(CLOSE, position) + len(CLOSE)) if is_closed else None

    def call_rule(self, grammar: Grammar, opener: str, spec: ReplySpec) -> str:
        newline, heads = grammar.literal("\n"), {name: grammar.literal(f'{name}">\n') for name in spec.tools}
        functions = grammar.one_of(
            f"{heads[name]} {_ARGUMENTS.rule(grammar, tool.parameters, newline)}" for name, tool in spec.tools.items()
        )
        invoke = f"({grammar.literal(INVOKE)} {functions} {grammar.literal(END_INVOKE)} {newline})"
        return grammar.rule(f"{newline} {invoke}{'+' if spec.parallel_calls else ''} {grammar.marker(CLOSE)}")
