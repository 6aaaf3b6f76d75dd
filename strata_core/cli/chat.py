"""A chat on the terminal. Each turn renders the whole conversation, and the model reuses the prefix that it cached."""

import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

from strata_core.cli.answer import Answer
from strata_core.cli.loading import PendingModel, require_answer_room
from strata_core.cli.output import note, prompt
from strata_core.cli.prompt import opening_messages
from strata_core.engine.context_plan import context_limit
from strata_core.engine.engine import Engine
from strata_core.engine.sampler import Sampling
from strata_core.text.chat import ChatPrompt, ChatTemplate, has_chat_template
from strata_core.text.conversation import Conversation, Message, Reasoning, Text
from strata_core.util.errors import InputError, ModelFileError
from strata_core.util.files import decode_text

_TERMINAL_LINE_BYTES = 4096  # Linux drops the rest of a longer line without a word


def _typed_lines() -> Iterator[bytes]:
    """Yields the non-blank lines that the user types, until Ctrl-D."""
    try:
        while True:
            prompt("> ")
            if not (line := sys.stdin.buffer.readline()):
                return
            if line.strip():
                yield line
    finally:  # the shell's prompt then starts on a line of its own
        note("")


def _message(line: bytes) -> str:
    if len(line) >= _TERMINAL_LINE_BYTES:
        raise InputError(f"the terminal cuts a line at {_TERMINAL_LINE_BYTES - 1:,} bytes: give a long prompt with -f")
    return decode_text(line, "the line").removesuffix("\n")


@contextmanager
def _stoppable(tokens: Iterator[int]) -> Iterator[Iterator[int]]:
    """Defers Ctrl-C, after the prefill, to the end of a decode step: interrupting one would empty the expert cache."""
    pressed, usual = Event(), signal.getsignal(signal.SIGINT)

    def until_pressed() -> Iterator[int]:
        for token in tokens:
            signal.signal(signal.SIGINT, lambda *_: pressed.set())
            yield token
            if pressed.is_set():
                return

    try:
        yield until_pressed()
    finally:
        signal.signal(signal.SIGINT, usual)


def _reply(chat: ChatPrompt, tokens: list[int]) -> Message:
    """Returns an answer as the next turn's history has it, with its reasoning apart from its text."""
    parser = chat.parser()
    parts = [part for token in tokens for part in parser.push(token)] + parser.flush()
    text, reasoning = ("".join(part.text for part in parts if isinstance(part, kind)) for kind in (Text, Reasoning))
    return Message("assistant", text, reasoning)


class Chat:
    """An interactive chat. The constructor checks the model's template and vocabulary, and loads nothing."""

    def __init__(self, pending: PendingModel, arguments: Namespace, sampling: Sampling) -> None:
        self._pending, self._sampling = pending, sampling
        self._limit, self._max_context = arguments.max_tokens, arguments.max_context
        if not has_chat_template(pending.file.metadata):
            raise ModelFileError("the model file has no chat template, so it cannot chat: give a prompt with -p or -f")
        self._template = ChatTemplate(pending.file.metadata, pending.tokenizer)
        self._messages = opening_messages(arguments)
        shortest = self._prompt(Message("user", "?")).ids
        require_answer_room(len(shortest), self._limit, context_limit(pending.file, self._max_context), "conversation")

    def _prompt(self, question: Message) -> ChatPrompt:
        return self._template.prompt(Conversation([*self._messages, question]), self._pending.network.vocabulary)

    def run(self) -> None:
        with self._pending.load(self._max_context) as model:
            note("Ctrl-C stops an answer, and Ctrl-D leaves.")
            for line in _typed_lines():
                try:
                    self._turn(model, Message("user", _message(line)))
                except InputError as error:
                    note(f"not sent, and the chat is as it was: {error}")
                except KeyboardInterrupt:
                    note("")

    def _turn(self, model: Engine, question: Message) -> None:
        chat, capacity = self._prompt(question), model.sequence.capacity
        remedy = model.runner.context.remedy("--max-context")
        require_answer_room(len(chat.ids), self._limit, capacity, "conversation", remedy)
        room = capacity - len(chat.ids) + 1  # the last token generated never enters the KV cache
        answer = Answer(model, self._pending.tokenizer, chat.ids, self._limit or room, self._sampling, is_exact=False)
        with _stoppable(answer.tokens()) as tokens:
            answer.stream(tokens)
            self._messages += [question, _reply(chat, answer.generated)]
            if not self._limit and len(answer.generated) == room:
                note(f"the answer stops here, as the context of {capacity:,} is full: {remedy}")
            answer.summarise()
