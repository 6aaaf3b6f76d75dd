"""Text with reasoning between <think> and </think>. Subclasses add tool calls, each of which starts with a tag."""

from collections.abc import Mapping
from dataclasses import replace

from strata_core.text.conversation import Message, Part, Reasoning, Text, Tool, ToolCall
from strata_core.text.formats.base import Format
from strata_core.text.grammar import Grammar
from strata_core.text.reply import ReplySpec, Stage
from strata_core.text.tokenizer import Tokenizer

Calls = tuple[list[ToolCall], int]  # and where their text ends


class Tagged(Format):
    name = "plain"
    has_tools = False
    think_marker, think_label, end_think = "<think>", "", "</think>"  # a label is plain text after the marker
    openers: tuple[str, ...] = ()  # the tags that start a call
    closers: tuple[str, ...] = ()  # its other tags, if a vocabulary may have control tokens for them

    @property
    def think(self) -> str:
        """The text that opens reasoning."""
        return self.think_marker + self.think_label

    def read_calls(self, text: str, start: int, tools: Mapping[str, Tool]) -> Calls | None:
        """Reads on from the opener at `start`. Returns None if more text may complete it, or raises ValueError.

        More text must never change a result, since a reply may be cut into tokens anywhere.
        """
        raise NotImplementedError

    def call_rule(self, grammar: Grammar, opener: str, spec: ReplySpec) -> str:
        """Returns the rule for what follows an opener."""
        raise NotImplementedError

    def is_used_by(self, source: str) -> bool:
        return True

    def has_reasoning(self, source: str) -> bool:
        return self.think in source or self.end_think in source

    def stage_after(self, prompt: str) -> Stage:
        if prompt.rstrip().endswith(self.think):
            return "reasoning"
        return "answer" if prompt.rstrip().endswith(self.end_think) else "undecided"

    def split_reasoning(self, message: Message) -> Message:
        if message.reasoning or not (
            message.content.lstrip().startswith(self.think) or self.end_think in message.content
        ):
            return message
        reasoning, _, answer = message.content.lstrip().removeprefix(self.think).partition(self.end_think)
        return replace(message, content=answer.lstrip(), reasoning=reasoning.lstrip())

    def reasoning_start(self) -> str:
        return self.think + "\n"

    def reasoning_endings(self, spec: ReplySpec) -> list[str]:
        return ["\n" + self.end_think]

    def parser(self, tokenizer: Tokenizer, spec: ReplySpec) -> "TagParser":
        return TagParser(self, tokenizer, spec)

    def reply_rule(self, grammar: Grammar, spec: ReplySpec) -> str:
        calls = {opener: self.call_rule(grammar, opener, spec) for opener in self.openers if spec.tools}
        after_text = [f"{grammar.through(opener)} {call}" for opener, call in calls.items()]
        if spec.allows_prose:
            think_tags = [
                grammar.through(self.think_marker),
                grammar.through(self.end_think),
            ]  # which may be control tokens
            return f"{grammar.one_of(after_text + think_tags)}* {grammar.TEXT}"

        answers = [] if spec.must_call or spec.json_schema is None else [grammar.json(spec.json_schema)]
        more_calls = ""
        if calls:
            call = grammar.one_of(f"{grammar.marker(opener)} {call}" for opener, call in calls.items())
            more_calls = f"({grammar.SPACE} {call})*" if spec.parallel_calls else ""
            answers.append(f"{call} {more_calls}")
        answer = grammar.one_of(answers)
        ends = [f"{grammar.through(self.end_think)} {grammar.SPACE} {answer}"]
        reasoning = grammar.one_of(ends + [f"{call} {more_calls}" for call in after_text])
        label = grammar.literal(self.think_label) if self.think_label else ""
        either = f"{answer} | {grammar.marker(self.think_marker)} {label} {reasoning}"
        return {"undecided": either, "reasoning": reasoning, "answer": answer}[spec.stage]


class TagParser:
    """Holds back only what may yet be a tag or a call, and the whitespace before that."""

    def __init__(self, format: Tagged, tokenizer: Tokenizer, spec: ReplySpec) -> None:
        self._format, self._spec, self._stage = format, spec, spec.stage
        self._openers = format.openers if spec.tools else ()
        self._control_ids = tokenizer.control_ids
        tags = (format.think_marker, format.end_think, *self._openers, *(format.closers if spec.tools else ()))
        self._stream = tokenizer.stream({self._control_ids[tag] for tag in tags if tag in self._control_ids})
        self._held = ""
        self._parts: list[Part] = []
        self._is_in_call = self._has_called = False
        self._follows_tag = spec.stage == "reasoning" and spec.separates_reasoning and not spec.prefill
        if spec.stage == "answer":
            self._read(spec.prefill, is_last=False)  # It may end inside a call.
            self._held = self._held if self._is_in_call else ""

    @property
    def is_reasoning(self) -> bool:
        return self._stage == "reasoning" and not self._is_in_call

    def push(self, token: int) -> list[Part]:
        return self._read(self._stream.push(token), is_last=False)

    def flush(self) -> list[Part]:
        return self._read(self._stream.flush(), is_last=True)

    def _read(self, text: str, is_last: bool) -> list[Part]:
        self._held += text
        while self._step(is_last):
            pass
        parts, self._parts = self._parts, []
        return parts

    def _step(self, is_last: bool) -> bool:
        """Reads through the next tag, and returns whether there was one."""
        if self._follows_tag:
            self._held = self._held.lstrip()
            self._follows_tag = not self._held
        if self._stage != "reasoning" and not self._settle_start(is_last):
            return False
        tags = (self._format.end_think, *self._openers) if self._stage == "reasoning" else self._openers
        found = [(start, tag) for tag in tags if (start := self._held.find(tag)) >= 0]
        if not found:
            self._emit(len(self._held) if is_last else self._certain_length(tags))
            return False
        start, tag = min(found)
        certain = len(self._held[:start].rstrip())
        self._emit(certain)
        if tag != self._format.end_think:
            return self._read_calls(tag, start - certain, is_last)
        self._pass_think_tag(tag, start - certain)
        self._stage = "answer"
        return True

    def _settle_start(self, is_last: bool) -> bool:
        """Looks at how the reply or its answer starts, and returns whether that is known yet."""
        text = self._held.lstrip()
        if self._stage == "undecided":
            if self._format.think.startswith(text) and text != self._format.think and not is_last:
                return False
            self._stage = "answer"
            if text.startswith(self._format.think):
                self._pass_think_tag(self._format.think, len(self._held) - len(text))
                self._stage = "reasoning"
                return True
        if self._spec.json_schema is not None and text and not text.startswith("<"):
            self._openers = ()  # The answer is JSON, so a tag in it is part of a string.
        return True

    def _pass_think_tag(self, tag: str, start: int) -> None:
        if self._spec.separates_reasoning:
            self._drop(start + len(tag))
        # Unparsed text does not show control tokens, unless a label would be left to run into the reasoning.
        elif tag in self._control_ids and not self._format.think_label:
            self._emit(start)
            self._held = self._held[len(tag) :]
        else:
            self._emit(start + len(tag))

    def _read_calls(self, opener: str, start: int, is_last: bool) -> bool:
        try:
            read = self._format.read_calls(self._held, start, self._spec.tools)
            self._is_in_call = read is None and not is_last
        except ValueError:
            read, self._is_in_call = None, False
        if self._is_in_call:
            return False
        if read is None:
            self._emit(start + len(opener))
            return True
        calls, end = read
        for call in calls:
            if self._spec.parallel_calls or not self._has_called:
                self._parts.append(call)
            self._has_called = True
        self._drop(end)
        return True

    def _certain_length(self, tags: tuple[str, ...]) -> int:
        held = self._held
        if not tags:
            return len(held)
        starts = range(max(len(held) - max(map(len, tags)), 0), len(held))
        end = next((i for i in starts if any(tag.startswith(held[i:]) for tag in tags)), len(held))
        return len(held[:end].rstrip())

    def _emit(self, length: int) -> None:
        text, self._held = self._held[:length], self._held[length:]
        if text:
            is_apart = self._stage == "reasoning" and self._spec.separates_reasoning
            self._parts.append(Reasoning(text) if is_apart else Text(text))

    def _drop(self, length: int) -> None:
        """Drops text that has been read, and the whitespace after it."""
        self._held = self._held[length:].lstrip()
        self._follows_tag = not self._held
