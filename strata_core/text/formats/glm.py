"""Keys and values in tags, as GLM-4.5 and later write a call. From GLM-4.7 on, there are no newlines between them.

<tool_call>weather
<arg_key>city</arg_key>
<arg_value>Oslo</arg_value>
</tool_call>
"""

import re
from collections.abc import Mapping

from strata_core.text.conversation import Tool
from strata_core.text.formats.arguments import ArgumentTags, may_start
from strata_core.text.formats.tagged import Calls, Tagged
from strata_core.text.grammar import Grammar
from strata_core.text.reply import ReplySpec

OPEN, CLOSE, KEY, VALUE = "<tool_call>", "</tool_call>", "<arg_key>", "<arg_value>"
_NAME = re.compile(r"\n?([^\s<>]*)")
_ARGUMENTS = ArgumentTags(KEY, ("</arg_key>", VALUE), "</arg_value>", end=CLOSE)


class Glm(Tagged):
    name = "glm"
    has_tools = True
    openers, closers = (OPEN,), (CLOSE, KEY, "</arg_key>", VALUE, "</arg_value>")

    def is_used_by(self, source: str) -> bool:
        return all(tag in source for tag in (OPEN, KEY, VALUE)) and "<tool_calls>" not in source

    def read_calls(self, text: str, start: int, tools: Mapping[str, Tool]) -> Calls | None:
        name = _NAME.match(text, start + len(OPEN))
        assert name
        if (rest := text[name.end() :]) and not (name[1] and may_start(rest, KEY, CLOSE)):
            raise ValueError("prose only mentions the tag")
        if CLOSE not in rest or not (read := _ARGUMENTS.read(text, name.end(), name[1], tools)):
            return None
        call, position = read
        return [call], text.index(CLOSE, position) + len(CLOSE)

    def call_rule(self, grammar: Grammar, opener: str, spec: ReplySpec) -> str:
        newline = grammar.literal("\n") + "?"
        functions = grammar.one_of(
            f"{grammar.literal(name)} {newline} {_ARGUMENTS.rule(grammar, tool.parameters, newline)}"
            for name, tool in spec.tools.items()
        )
        return grammar.rule(f"{functions} {grammar.marker(CLOSE)}")
