"""The process that chat.py starts: reads a request as JSON, limits itself, renders, and replies with a line of JSON.

Templates are written for Transformers, so the options, filters and globals here are the ones that it gives them.
"""

import json
import resource
import sys
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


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


def render(template: str, variables: dict[str, Any], characters: int) -> str:
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
    )
    jinja.filters["tojson"] = tojson
    jinja.globals.update(raise_exception=raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
    pieces, length = [], 0
    for piece in jinja.from_string(template).generate(
        variables, add_generation_prompt=True, tools=None, documents=None
    ):
        length += len(piece)
        if length > characters:
            raise OverflowError(f"the output passed {characters} characters")
        pieces.append(piece)
    return "".join(pieces)


def limit(kind: int, most: int) -> None:
    current, _ = resource.getrlimit(kind)
    if current == resource.RLIM_INFINITY or most < current:
        resource.setrlimit(kind, (most, most))


def main() -> None:
    request = json.load(sys.stdin)
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limit(resource.RLIMIT_AS, mapped_bytes + request["memory_bytes"])
    limit(resource.RLIMIT_CPU, request["seconds"])
    limit(resource.RLIMIT_CORE, 0)
    try:
        reply = {"prompt": render(request["template"], request["variables"], request["characters"])}
    except Refusal as refusal:
        reply = {"refusal": str(refusal)[:300]}
    except Exception as error:  # A template can raise anything.
        reply = {"failure": f"{type(error).__name__}: {error!s:.300}"}
    print(json.dumps(reply))


if __name__ == "__main__":
    main()
