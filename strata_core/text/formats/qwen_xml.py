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
from typing import Any

from strata_core.text.conversation import Json, Tool
from strata_core.text.formats.tagged import Calls, Tagged
from strata_core.text.formats.text_values import parameters_of, typed_value, value_rule
from strata_core.text.grammar import Grammar
from strata_core.text.json_values import tool_call
from strata_core.text.reply import ReplySpec

OPEN, CLOSE, FUNCTION = "<tool_call>", "</tool_call>", "<function="
_HEAD = re.compile(rf"(?:{OPEN}\s*)?{FUNCTION}([^<>\n]+)>")
_UNFINISHED_HEAD = re.compile(rf"{FUNCTION}[^<>\n]*")
_KEY = re.compile(r"\s*<parameter=([^<>\n]+)>")
_END = re.compile(rf"\s*</function>\s*{CLOSE}")
# Nothing is escaped, so a closing tag ends a value only if the rest of a call follows it.
_END_OF_VALUE = re.compile(rf"</parameter>(?={_KEY.pattern}|{_END.pattern})")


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
        if not any(tag.startswith(text[head.end() :].lstrip()[: len(tag)]) for tag in ("<parameter=", "</function>")):
            raise ValueError("prose only mentions the function")
        if text.find(CLOSE, start) < 0:
            return None
        name, position = head[1].strip(), head.end()
        schema = tools[name].parameters if name in tools else {}
        properties, _ = parameters_of(schema)
        arguments: dict[str, Any] = {}
        while key := _KEY.match(text, position):
            if not (end := _END_OF_VALUE.search(text, key.end())):
                return None
            value = text[key.end() : end.start()].removeprefix("\n").removesuffix("\n")
            arguments[key[1]] = typed_value(value, properties.get(key[1], schema.get("additionalProperties")), schema)
            position = end.end()
        closed = _END.match(text, position)
        return ([tool_call(name, arguments)], closed.end()) if closed else None

    def call_rule(self, grammar: Grammar, opener: str, spec: ReplySpec) -> str:
        functions = grammar.one_of(
            " ".join((grammar.literal(f"{name}>\n"), *_parameter_rules(grammar, tool.parameters)))
            for name, tool in spec.tools.items()
        )
        head = grammar.literal("\n" + FUNCTION) if opener == OPEN else ""
        return grammar.rule(" ".join((head, functions, grammar.literal("</function>\n"), grammar.marker(CLOSE))))


def _parameter_rules(grammar: Grammar, schema: Json) -> list[str]:
    def rule_for(value: object) -> str:
        return value_rule(grammar, value, schema, "\n</parameter>\n", r"</parameter>\s*<(parameter=|/function>)")

    properties, required = parameters_of(schema)
    if not properties and schema.get("additionalProperties") is not False and "properties" not in schema:
        return [rf'("<parameter=" /[^<>\n]+>\n/ {rule_for({})})*']
    rules = []
    for key, value in properties.items():
        if not _KEY.fullmatch(f"<parameter={key}>"):
            raise ValueError(f"this model cannot write a parameter named {key!r:.80}")
        head = grammar.literal(f"<parameter={key}>\n")
        rules.append(f"({head} {rule_for(value)}){'' if key in required else '?'}")
    return rules
