"""Serve a model over HTTP, with OpenAI's API for completions and chat."""

import os
import re
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec

from strata_core.cli import options
from strata_core.cli.loading import PendingModel
from strata_core.cli.output import note
from strata_core.engine.engine import DEFAULT_CONTEXT
from strata_core.util.errors import InputError, StrataError

KEY_VARIABLE = "STRATA_API_KEY"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=f"{options.MODEL_HELP} (default: a small Granite)")
    parser.add_argument("--host", default="127.0.0.1", metavar="ADDRESS", help="where to listen (%(default)s)")
    parser.add_argument(
        "--port", type=options.integer(0, 65535), default=8080, metavar="N", help="0 takes a free one (%(default)s)"
    )
    parser.add_argument("--api-key", metavar="KEY", help=f"require this key; {KEY_VARIABLE} keeps it out of `ps`")
    parser.add_argument(
        "--max-queue",
        type=options.integer(0, 4096),
        default=16,
        metavar="N",
        help="requests that may wait (%(default)s)",
    )
    options.add_loading(parser)
    options.add_draft(parser)
    options.add_context(parser, DEFAULT_CONTEXT)


def _key(arguments: Namespace) -> str | None:
    """Returns the API key, if any. An empty one, as from a script's unset variable, must not leave the server open."""
    is_flag = arguments.api_key is not None
    key: str | None = arguments.api_key if is_flag else os.environ.get(KEY_VARIABLE)
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise InputError(f"{'--api-key' if is_flag else KEY_VARIABLE} must be visible ASCII, not empty, with no spaces")
    return key


def execute(arguments: Namespace) -> None:
    if missing := [name for name in ("starlette", "uvicorn") if find_spec(name) is None]:
        raise StrataError(f"`strata serve` needs {' and '.join(missing)}: pip install 'strata-core[serve]'")
    from strata_core.serve.access import Access, base_url, is_loopback, listen
    from strata_core.serve.server import Server
    from strata_core.serve.worker import Worker

    key = _key(arguments)
    with listen(arguments.host, arguments.port) as listener:
        access = Access(key, arguments.host, is_loopback(listener))
        if key is None and not access.is_loopback:
            note(f"warning: anyone who can reach this machine can use the model: set {KEY_VARIABLE} to require a key")
        pending = PendingModel(arguments, arguments.draft)
        name = re.sub(r"(-[0-9]{5}-of-[0-9]{5})?\.gguf$", "", pending.file.path.name)
        tokenizer = pending.tokenizer
        with pending.load(arguments.max_context) as model:
            engine = Worker(model, tokenizer, arguments.max_queue)
            server = Server(engine, name, access, lambda: note(f"serving {name} at {base_url(listener)}"))
            server.run([listener])
    if server.was_interrupted:
        raise KeyboardInterrupt
