"""The ways of giving a prompt, which `run` and `profile` share."""

import fcntl
import os
import sys
import termios
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from strata_core.cli import options
from strata_core.cli.loading import PendingModel
from strata_core.cli.output import note
from strata_core.text.chat import ChatTemplate, chat_ids
from strata_core.text.conversation import Conversation, Message
from strata_core.util.errors import InputError
from strata_core.util.files import read_stream, read_text

_WAYS = "give one with -p TEXT, -f FILE or --ids LIST, or pipe it in"


def _ids(text: str) -> list[int]:
    return list(map(options.integer(0, (1 << 31) - 1), options.listed(text.strip().strip("[]"))))


def _typed(text: str) -> str:
    with suppress(UnicodeError):  # under an ASCII locale, UTF-8 arrives as escaped bytes
        text = os.fsencode(text).decode()
    return text


def add_prompt(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-p", "--prompt", type=_typed, metavar="TEXT", help="the prompt (default: what is piped in)")
    source.add_argument("--ids", type=_ids, metavar="LIST", help="token ids in place of text, as in 1,2,3")
    parser.add_argument("-f", "--file", metavar="FILE", help="a text file, or - for stdin; it follows any -p")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--raw", action="store_true", help="take the text as it is, with no chat template")
    form.add_argument("--system", type=_typed, metavar="TEXT", help="a system prompt")


def names_a_prompt(arguments: Namespace) -> bool:
    return any(source is not None for source in (arguments.prompt, arguments.file, arguments.ids))


def read_file(name: str) -> str:
    """Returns the text of the file that -f names, where - is stdin."""
    if name != "-":
        return read_text(name)
    if not sys.stdin:
        raise InputError("cannot read the standard input: it is closed")
    return read_stream(sys.stdin.buffer, "the standard input")


def prompt_text(arguments: Namespace) -> str | None:
    """Returns the prompt from -p, -f or stdin, or None if --ids was given."""
    if arguments.ids:
        if arguments.file is not None or arguments.system is not None:
            raise InputError("--ids is the whole prompt, so it cannot go with -f or --system")
        return None
    texts = [arguments.prompt]
    if arguments.file is not None:
        texts.append(read_file(arguments.file))
    elif arguments.prompt is None:
        if not sys.stdin or sys.stdin.isatty():
            raise InputError(f"there is no prompt: {_WAYS}")
        texts.append(read_file("-"))
    if not any(texts):
        raise InputError(f"the prompt is empty: {_WAYS}")
    return "\n\n".join(filter(None, texts))


def note_unread_input() -> None:
    """Says so if piped text is waiting. It is not read unasked, as it may be a script's and may never end."""
    with suppress(OSError, ValueError):
        if sys.stdin and not sys.stdin.isatty() and any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4))):
            note("the text that is piped in was not read: add `-f -` to join it to the prompt")


def text_ids(arguments: Namespace, pending: PendingModel, text: str) -> list[int]:
    metadata, tokenizer = pending.file.metadata, pending.tokenizer
    if arguments.raw:
        return tokenizer.encode(text)
    if arguments.system is None:
        return chat_ids(metadata, tokenizer, text)
    conversation = Conversation([Message("system", arguments.system), Message("user", text)])
    return ChatTemplate(metadata, tokenizer).prompt(conversation, pending.network.vocabulary).ids
