"""The process that sandbox.py starts. For each request it limits itself, does the work, and replies.

Templates are written for Transformers, so the options, filters and globals here are the ones that it gives them.
"""

import functools
import itertools
import json
import math
import pickle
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
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace, missing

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
    """The same sandbox, with short cuts for what a template does for every message of a long conversation."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in DICT_ATTRIBUTES:  # `message.role`, with no AttributeError first
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) in (LoopContext, Namespace) and attribute[0] != "_":  # they hold only what the template has
            value = getattr(obj, attribute, missing)
            return self.undefined(obj=obj, name=attribute) if value is missing else value
        return super().getattr(obj, attribute)

    def call(
        self, context: Context, obj: Any, /, *args: Any, _loop_vars: Any = None, _block_vars: Any = None, **kwargs: Any
    ) -> Any:
        if type(obj) is Macro:  # the template's own code, which this sandbox runs too
            return obj(context.eval_ctx, *args, **kwargs)
        return super().call(context, obj, *args, _loop_vars=_loop_vars, _block_vars=_block_vars, **kwargs)


@functools.lru_cache(maxsize=1)
def compiled(source: str) -> Template:
    jinja = Environment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag])
    jinja.filters.update(tojson=tojson, from_json=from_json)
    jinja.globals.update(raise_exception=raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
    return jinja.from_string(source)


def render(source: str, variables: dict[str, Any], characters: int) -> bytes:
    """Returns the prompt in UTF-8, and so fails if the template writes a lone surrogate, which no tokenizer takes."""
    pieces, parts, length = compiled(source).generate(variables), [], 0
    while some := list(itertools.islice(pieces, 1024)):
        if (length := length + sum(map(len, some))) > characters:
            raise OverflowError(f"the output passed {characters} characters")
        parts.append(b"".join(map(str.encode, some)))  # Most pieces are ASCII, and encoding those is only a copy.
    return b"".join(parts)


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


def answer(request: dict[str, Any]) -> dict[str, str | bytes]:
    mapped_bytes = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
    try:
        with (
            limit(resource.RLIMIT_AS, mapped_bytes + request["memory_bytes"]),
            limit(resource.RLIMIT_CPU, math.ceil(time.process_time() + request["seconds"])),
        ):
            if "grammar" in request:
                return {"verdict": try_grammar(request["grammar"])}
            return {"prompt": render(request["template"], pickle.loads(request["variables"]), request["characters"])}
    except Refusal as refusal:
        return {"refusal": str(refusal)[:300]}
    except Exception as error:  # A template can raise anything.
        return {"failure": f"{type(error).__name__}: {error!s:.300}"}


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXCPU, signal.SIG_DFL)  # The parent may ignore or block it, and a child inherits both.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGXCPU])
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]  # which ends when the parent does
        kind, text = answer(pickle.load(sys.stdin.buffer)).popitem()
        data = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")
        sys.stdout.buffer.write(json.dumps({kind: len(data)}).encode() + b"\n" + data)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
