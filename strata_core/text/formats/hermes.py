"""JSON in tags, as Hermes, Qwen2.5, Qwen3 and Granite 4 write a call.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

import re
from collections.abc import Mapping

from strata_core.text.conversation import Tool, ToolCall
from strata_core.text.formats.tagged import Calls, Tagged
from strata_core.text.grammar import Grammar
from strata_core.text.json_values import read_json, tool_call
from strata_core.text.reply import ReplySpec

OPEN, CLOSE = "<tool_call>", "</tool_call>"
OTHER_FORMATS = "<arg_key>|<tool_calls>"  # whose templates also hold these tags
_CLOSE = re.compile(rf"\s*{CLOSE}")
_SPACE = re.compile(r"\s*")


class Hermes(Tagged):
    name = "hermes"
    has_tools = True
    openers, closers = (OPEN,), (CLOSE,)

    def is_used_by(self, source: str) -> bool:
        return (
            CLOSE in source and bool(re.search(r'\\?"arguments\\?":', source)) and not re.search(OTHER_FORMATS, source)
        )

    def read_calls(self, text: str, start: int, tools: Mapping[str, Tool]) -> Calls | None:
        start = value_start(text, start + len(OPEN), "{")
        if text.find(CLOSE, start) < 0:
            return None
        try:
            value, end = read_json(text, start)
        except ValueError:  # The closing tag may be inside a string.
            return None
        closed = _CLOSE.match(text, end)
        return ([call_from(value)], closed.end()) if closed else None

    def call_rule(self, grammar: Grammar, opener: str, spec: ReplySpec) -> str:
        return grammar.rule(f"{grammar.SPACE} {object_rule(grammar, spec)} {grammar.SPACE} {grammar.marker(CLOSE)}")


def value_start(text: str, start: int, bracket: str) -> int:
    """Skips whitespace. Raises ValueError if anything but `bracket` follows, as when prose only mentions a tag."""
    space = _SPACE.match(text, start)
    assert space
    if text[space.end() : space.end() + 1] not in ("", bracket):
        raise ValueError("no call follows the tag")
    return space.end()


def call_from(value: object) -> ToolCall:
    if not isinstance(value, dict) or not value.keys() <= {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError("a call is an object with a name and arguments")
    return tool_call(value.get("name"), value.get("arguments", value.get("parameters", {})))


def object_rule(grammar: Grammar, spec: ReplySpec) -> str:
    """Returns the rule for {"name": ..., "arguments": ...}."""
    heads = {name: grammar.literal(f'{name}", "arguments": ') for name in spec.tools}
    tools = grammar.one_of(f"{head} {grammar.json(spec.tools[name].parameters)}" for name, head in heads.items())
    return grammar.rule(" ".join((grammar.literal('{"name": "'), tools, grammar.literal("}"))))
