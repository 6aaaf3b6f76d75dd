"""The process that sandbox.py starts. For each line of JSON it limits itself, does the work, and replies with a line.

Templates are written for Transformers, so the options, filters and globals here are the ones that it gives them.
"""

import functools
import json
import math
import resource
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

DICT_ATTRIBUTES = frozenset(dir(dict))
GRAMMAR_STACK_BYTES = 1 << 20  # half of the least that glibc gives a thread by default


class Refusal(Exception):
    """The error that a template raises, with `raise_exception`, to reject the messages."""


class GenerationTag(Extension):
    """{% generation %} marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def raise_exception(message: object) -> NoReturn:
    raise Refusal(message)


def tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Replaces Jinja's own filter, which escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def from_json(text: str) -> Any:
    return json.loads(text)


class Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Reads `message.role` without raising an AttributeError first: some templates take quadratic time in those."""
        if type(obj) is dict and attribute in obj and attribute not in DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


@functools.lru_cache(maxsize=1)
def compiled(source: str) -> Template:
    jinja = Environment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag])
    jinja.filters.update(tojson=tojson, from_json=from_json)
    jinja.globals.update(raise_exception=raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
    return jinja.from_string(source)


def render(source: str, variables: dict[str, Any], characters: int) -> str:
    pieces, length = [], 0
    for piece in compiled(source).generate(variables):
        length += len(piece)
        if length > characters:
            raise OverflowError(f"the output passed {characters} characters")
        pieces.append(piece)
    prompt = "".join(pieces)
    prompt.encode()  # A template can write a lone surrogate, which no tokenizer takes.
    return prompt


def try_grammar(lark: str) -> str:
    import llguidance

    threading.stack_size(GRAMMAR_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(llguidance.LLMatcher.validate_grammar, lark).result()[:300]


@contextmanager
def limit(kind: int, most: int) -> Iterator[None]:
    """Lowers a soft limit for one request. The next may need more, and a hard limit could not be raised again."""
    soft, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (most if soft == resource.RLIM_INFINITY else min(most, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(kind, (soft, hard))


def answer(request: dict[str, Any]) -> dict[str, str]:
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    try:
        with (
            limit(resource.RLIMIT_AS, mapped_bytes + request["memory_bytes"]),
            limit(resource.RLIMIT_CPU, math.ceil(time.process_time() + request["seconds"])),
        ):
            if "grammar" in request:
                return {"verdict": try_grammar(request["grammar"])}
            return {"prompt": render(request["template"], request["variables"], request["characters"])}
    except Refusal as refusal:
        return {"refusal": str(refusal)[:300]}
    except Exception as error:  # A template can raise anything.
        return {"failure": f"{type(error).__name__}: {error!s:.300}"}


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXCPU, signal.SIG_DFL)  # The parent may ignore or block it, and a child inherits both.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGXCPU])
    for line in sys.stdin.buffer:  # which ends when the parent does
        print(json.dumps(answer(json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
