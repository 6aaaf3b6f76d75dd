"""The ways of giving a prompt, which `run` and `profile` share."""

import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from strata_core.cli import options
from strata_core.cli.loading import PendingModel
from strata_core.text.chat import chat_ids
from strata_core.util.errors import InputError
from strata_core.util.files import read_stream, read_text

_WAYS = "give one with -p TEXT, -f FILE or --ids LIST, or pipe it in"


def _ids(text: str) -> list[int]:
    return list(map(options.integer(0, (1 << 31) - 1), options.listed(text)))


def add_prompt(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-p", "--prompt", metavar="TEXT", help="the prompt (default: what is piped in)")
    source.add_argument("-f", "--file", metavar="FILE", help="a text file that holds the prompt")
    source.add_argument("--ids", type=_ids, metavar="LIST", help="token ids in place of text, as in 1,2,3")
    parser.add_argument("--raw", action="store_true", help="take the text as it is, with no chat template")


def names_a_prompt(arguments: Namespace) -> bool:
    return any(source is not None for source in (arguments.prompt, arguments.file, arguments.ids))


def prompt_text(arguments: Namespace) -> str | None:
    """Returns the prompt from -p, -f or stdin, or None if --ids was given."""
    if arguments.ids:
        return None
    if arguments.prompt is not None:
        text: str = arguments.prompt
        with suppress(UnicodeError):  # under an ASCII locale, UTF-8 arrives as escaped bytes
            text = os.fsencode(text).decode()
    elif arguments.file is not None:
        text = read_text(arguments.file)
    elif sys.stdin and not sys.stdin.isatty():
        text = read_stream(sys.stdin.buffer, "the standard input")
    else:
        raise InputError(f"there is no prompt: {_WAYS}")
    if not text:
        raise InputError(f"the prompt is empty: {_WAYS}")
    return text


def text_ids(arguments: Namespace, pending: PendingModel, text: str) -> list[int]:
    tokenizer = pending.tokenizer
    return tokenizer.encode(text) if arguments.raw else chat_ids(pending.file.metadata, tokenizer, text)
