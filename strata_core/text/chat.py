"""Turns a conversation into a prompt with the model file's chat template.

A template is a program from an untrusted file. Jinja's sandbox limits what it can reach but not what it can spend
(`9 ** 9 ** 9` is one call that nothing interrupts), so it runs in a process of its own, under the system's limits.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from strata_core.text.constraint import Constraint
from strata_core.text.conversation import Conversation, Part, Reasoning, Text
from strata_core.text.tokenizer import Tokenizer
from strata_core.util.errors import InputError, ModelFileError, StrataError

TEMPLATE_KEY = "tokenizer.chat_template"
PROCESSOR_SECONDS = 4  # The slowest real templates need about a second.
WAIT_SECONDS = 30  # A backstop: the limit that counts is processor time, so that a busy machine fails no template.


class ReplyParser:
    def __init__(self, tokenizer: Tokenizer, is_reasoning: bool, separates: bool) -> None:
        self._stream, self.is_reasoning, self._separates = tokenizer.stream(), is_reasoning, separates

    def push(self, token: int) -> list[Part]:
        text = self._stream.push(token)
        if text in ("<think>", "</think>") and self._separates:
            self.is_reasoning = text == "<think>"
            return []
        return [Reasoning(text) if self.is_reasoning and self._separates else Text(text)] if text else []

    def flush(self) -> list[Part]:
        return [Text(text)] if (text := self._stream.flush()) else []


class ChatPrompt:
    def __init__(self, tokenizer: Tokenizer, ids: list[int], separates: bool) -> None:
        self._tokenizer, self.ids, self._separates = tokenizer, ids, separates

    def parser(self) -> ReplyParser:
        is_reasoning = self._tokenizer.decode(self.ids[-16:]).rstrip().endswith("<think>")
        return ReplyParser(self._tokenizer, is_reasoning, self._separates)

    def constraint(self) -> Constraint | None:
        return None


class Format:
    name = "plain"


class ChatTemplate:
    def __init__(self, metadata: Mapping[str, object], tokenizer: Tokenizer, source: str | None = None) -> None:
        self._metadata = metadata if source is None else {TEMPLATE_KEY: source}
        if not has_chat_template(self._metadata):
            raise ModelFileError("the model file has no chat template; give it a plain prompt instead")
        self._tokenizer, self.format = tokenizer, Format()

    def prompt(self, conversation: Conversation, vocabulary: int) -> ChatPrompt:
        messages = [{"role": message.role, "content": message.content} for message in conversation.messages]
        ids = conversation_ids(self._metadata, self._tokenizer, messages)
        return ChatPrompt(self._tokenizer, ids, conversation.separates_reasoning)


def has_chat_template(metadata: Mapping[str, object]) -> bool:
    template = metadata.get(TEMPLATE_KEY)
    return isinstance(template, str) and bool(template.strip())


def conversation_ids(metadata: Mapping[str, object], tokenizer: Tokenizer, messages: list[dict[str, str]]) -> list[int]:
    turns = [m | {"content": tokenizer.answer_in(m["content"])} if m["role"] == "assistant" else m for m in messages]
    return tokenizer.encode(render_chat(metadata, turns, tokenizer.bos_text, tokenizer.eos_text), add_bos=False)


def chat_ids(metadata: Mapping[str, object], tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokenizes `text` as a user's turn, or as plain text if the model has no chat template."""
    if not has_chat_template(metadata):
        return tokenizer.encode(text)
    return conversation_ids(metadata, tokenizer, [{"role": "user", "content": text}])


def render_chat(metadata: Mapping[str, object], messages: list[dict[str, str]], bos_text: str, eos_text: str) -> str:
    """Renders the prompt up to the assistant's turn. The text already holds BOS if the model needs one."""
    if not has_chat_template(metadata):
        raise ModelFileError("the model file has no chat template; give it a plain prompt instead")
    size = _size(messages)
    reply = _run(
        {
            "template": metadata[TEMPLATE_KEY],
            "variables": {"messages": messages, "bos_token": bos_text, "eos_token": eos_text},
            "seconds": PROCESSOR_SECONDS,
            "memory_bytes": (256 << 20) + 64 * size,
            "characters": (1 << 20) + 8 * size,
        }
    )
    if "refusal" in reply:
        raise InputError(f"the chat template refuses these messages: {reply['refusal']!r}")
    if "failure" in reply:
        raise ModelFileError(f"the model file's chat template failed: {reply['failure']!r}")
    if not reply["prompt"]:
        raise InputError("the chat template makes an empty prompt of these messages")
    return reply["prompt"]


def _size(messages: list[dict[str, str]]) -> int:
    """Validates the messages, and returns their length in characters of JSON."""
    if not isinstance(messages, list) or not messages:
        raise InputError("messages must be a list of at least one message")
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise InputError(f"message {index} must have a 'role' and a 'content', both strings")
    try:
        return len(json.dumps(messages))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"messages must hold only JSON values: {error}") from None


def _run(request: Mapping[str, object]) -> dict[str, str]:
    # Run by path, so that it starts without NumPy, and with -P, so that this folder's modules shadow nothing.
    command = [sys.executable, "-P", str(Path(__file__).with_name("chat_sandbox.py"))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
    try:
        process = subprocess.run(
            command, input=json.dumps(request).encode(), capture_output=True, env=environment, timeout=WAIT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return {"failure": f"it did not finish in {WAIT_SECONDS} s"}
    except OSError as error:
        raise StrataError(f"cannot start a process for the chat template: {error}") from None
    if process.returncode < 0:
        return {"failure": f"it passed its limit of time ({PROCESSOR_SECONDS} s) or memory"}
    if process.returncode:
        cause = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise StrataError(f"the process for the chat template failed: {cause!r:.200}")
    reply: dict[str, str] = json.loads(process.stdout.splitlines()[-1])
    return reply
