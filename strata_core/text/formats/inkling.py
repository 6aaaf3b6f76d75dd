"""Inkling's reply, which is a series of blocks. Each has a role, perhaps a tool's name, a kind and a body.

<|message_model|><|content_thinking|>They want the weather.<|end_message|>
<|message_model|>weather<|content_invoke_tool_json|>{"name":"weather","args":{"city":"Oslo"}}<|end_message|>
"""

import contextlib
from dataclasses import replace

from strata_core.text.conversation import Message, Part, Reasoning, Text
from strata_core.text.formats.base import Format
from strata_core.text.grammar import Grammar
from strata_core.text.json_values import parse_json, tool_call
from strata_core.text.reply import ReplySpec, Stage
from strata_core.text.tokenizer import Tokenizer

MODEL, END = "<|message_model|>", "<|end_message|>"
THINKING, TEXT, INVOKE = "<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"


class Inkling(Format):
    name = "inkling"

    def is_used_by(self, source: str) -> bool:
        return all(marker in source for marker in (MODEL, INVOKE, END))

    def has_reasoning(self, source: str) -> bool:
        return THINKING in source

    def stage_after(self, prompt: str) -> Stage:
        return "reasoning" if prompt.endswith(THINKING) else "answer" if prompt.endswith(TEXT) else "undecided"

    def split_reasoning(self, message: Message) -> Message:
        if message.role != "assistant" or not message.content.startswith(THINKING):
            return message
        reasoning, _, answer = message.content.removeprefix(THINKING).partition(END)
        return replace(message, content=answer, reasoning=message.reasoning or reasoning)

    def reasoning_start(self) -> str:
        return MODEL + THINKING

    def reasoning_endings(self, spec: ReplySpec) -> list[str]:
        return [END + MODEL + header for header in (TEXT, *(name + INVOKE for name in spec.tools))]

    def parser(self, tokenizer: Tokenizer, spec: ReplySpec) -> "BlockParser":
        return BlockParser(tokenizer, spec)

    def reply_rule(self, grammar: Grammar, spec: ReplySpec) -> str:
        model, end, thinking, text, invoke = map(grammar.marker, (MODEL, END, THINKING, TEXT, INVOKE))
        calls = []
        for name, tool in spec.tools.items():
            head = grammar.literal(f'{{"name":"{name}","args":')
            calls.append(f'{grammar.literal(name)} {invoke} {head} {grammar.json(tool.parameters)} "}}" {end}')
        call = grammar.one_of(calls) if calls else ""
        some_calls = f"{call} ({model} {call})*" if spec.parallel_calls else call
        if spec.json_schema is None:
            after_text = f"({model} {some_calls})?" if calls else ""
            body = grammar.one_of([grammar.TEXT, f"{grammar.through(END)} {after_text}"])
        else:
            body = f"{grammar.json(spec.json_schema)} {end}?"
        if spec.stage == "answer":
            if spec.must_call:
                raise ValueError("this model cannot be made to call a tool after it has begun its answer")
            return body
        answers = ([] if spec.must_call else [f"{text} {body}"]) + ([some_calls] if calls else [])
        answer = grammar.one_of(answers)
        reasoning = f"{grammar.through(END)} {model} {answer}"
        # The first Inkling's template opens the block itself, and Inkling-2's leaves that to the model.
        return reasoning if spec.stage == "reasoning" else f"{model}? ({thinking} {reasoning} | {answer})"

    def history(self, messages: list[Message]) -> list[Message]:
        return [self.split_reasoning(message) for message in messages]


class BlockParser:
    """Reads markers by their ids, so one that the model spells out is text."""

    def __init__(self, tokenizer: Tokenizer, spec: ReplySpec) -> None:
        self._spec, self._stream, ids = spec, tokenizer.stream(), tokenizer.marker_ids
        self._markers = {ids[marker]: marker for marker in (MODEL, END, THINKING, TEXT, INVOKE) if marker in ids}
        self._kind = {"reasoning": THINKING, "answer": TEXT, "undecided": MODEL}[spec.stage]  # the last marker
        self._held = ""  # a header or a call so far
        self._has_called = False

    @property
    def is_reasoning(self) -> bool:
        return self._kind == THINKING

    def push(self, token: int) -> list[Part]:
        if (marker := self._markers.get(token)) is None:
            return self._read(self._stream.push(token))
        parts = self._read(self._stream.flush())
        if marker == INVOKE and self._kind == MODEL and self._spec.tools:  # The call's body names the tool again.
            self._held = ""
        parts += self._release()
        if not self._spec.separates_reasoning and self.is_reasoning != (marker == THINKING):
            parts.append(Text(END if self.is_reasoning else THINKING))
        self._kind = marker
        return parts

    def flush(self) -> list[Part]:
        return self._read(self._stream.flush()) + self._release()

    def _read(self, text: str) -> list[Part]:
        if self._kind in (MODEL, INVOKE):
            self._held += text
            return []
        is_apart = self.is_reasoning and self._spec.separates_reasoning
        return [Reasoning(text) if is_apart else Text(text)] if text else []

    def _release(self) -> list[Part]:
        """Returns what has been held back: a call, or text that was not one."""
        held, self._held = self._held, ""
        if self._kind == INVOKE and self._spec.tools:
            with contextlib.suppress(ValueError):
                if isinstance(value := parse_json(held), dict) and value.keys() <= {"name", "args"}:
                    call = tool_call(value.get("name"), value.get("args", {}))
                    is_wanted, self._has_called = self._spec.parallel_calls or not self._has_called, True
                    return [call] if is_wanted else []
        return [Text(held)] if held else []
