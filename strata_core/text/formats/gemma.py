"""Gemma 4's reasoning and calls. `gemma_values.py` has the syntax of the arguments.

<|channel>thought
They want the weather.<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from strata_core.text.conversation import Message, Tool
from strata_core.text.formats.gemma_values import QUOTE, ValueRules, read_value
from strata_core.text.formats.tagged import Calls, Tagged
from strata_core.text.grammar import Grammar
from strata_core.text.json_values import tool_call
from strata_core.text.reply import ReplySpec

OPEN, CLOSE, CALL = "<|tool_call>", "<tool_call|>", "call:"
_HEAD = re.compile(rf"{CALL}([^\s<>{{}}]+)(?={{)")
_CLOSE = re.compile(rf"\s*{re.escape(CLOSE)}")


class Gemma(Tagged):
    name = "gemma"
    has_tools, reasons_unasked = True, False
    think_marker, think_label, end_think = "<|channel>", "thought", "<channel|>"
    openers, closers = (OPEN,), (CLOSE, QUOTE)

    def is_used_by(self, source: str) -> bool:
        return all(tag in source for tag in (OPEN, CLOSE, QUOTE))

    def read_calls(self, text: str, start: int, tools: Mapping[str, Tool]) -> Calls | None:
        start += len(OPEN)
        if not CALL.startswith(text[start : start + len(CALL)]):
            raise ValueError("prose only mentions the tag")
        if text.find(CLOSE, start) < 0 or not (head := _HEAD.match(text, start)):
            return None
        try:
            arguments, end = read_value(text, head.end())
        except ValueError:  # The closing tag may be inside a string.
            return None
        closed = _CLOSE.match(text, end)
        return ([tool_call(head[1], arguments)], closed.end()) if closed else None

    def call_rule(self, grammar: Grammar, opener: str, spec: ReplySpec) -> str:
        functions = grammar.one_of(
            f"{grammar.literal(CALL + name)} {ValueRules(grammar, tool.parameters).value(tool.parameters)}"
            for name, tool in spec.tools.items()
        )
        return grammar.rule(f"{functions} {grammar.marker(CLOSE)}")

    def history(self, messages: list[Message]) -> list[Message]:
        opened = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
        turns: list[Message] = []
        names: list[str] = []  # of the calls that have no result yet
        for index, message in enumerate(messages):
            if message.role != "tool":
                names = [call.name for call in message.tool_calls]
                # The template ends the turn after text that goes with calls, so the open turn must have none.
                turns.append(_text_as_reasoning(self.split_reasoning(message)) if names and index > opened else message)
            elif names:  # It fails on a result that has no name, and drops one that follows no call.
                turns.append(replace(message, name=message.name or names[0]))
                names = names[1:] or names
            else:
                turns.append(Message("user", message.content))
        return turns


def _text_as_reasoning(message: Message) -> Message:
    return replace(message, content="", reasoning="\n\n".join(filter(None, (message.reasoning, message.content))))
