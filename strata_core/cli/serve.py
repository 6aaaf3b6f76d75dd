"""Serve a model over HTTP, with OpenAI's and Anthropic's APIs."""

import gc
import json
import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from strata_core.cli import options, short_flags
from strata_core.cli.loading import PendingModel
from strata_core.cli.output import note
from strata_core.engine.generation import Prompter
from strata_core.engine.sampler import Sampling
from strata_core.engine.tracing import MAX_DECODE_TOKENS
from strata_core.experts.budget import parse_budget
from strata_core.text.chat import ChatTemplate, has_chat_template
from strata_core.text.conversation import Conversation, Message
from strata_core.util.errors import InputError, StrataError
from strata_core.util.files import read_text

KEY_VARIABLE = "STRATA_API_KEY"
_YOUNG_OBJECTS = 5000  # A long chat's request has thousands, which Python's 700 would have the collector walk in vain.


def _origin(text: str) -> str:
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*,]+", origin):
        raise ArgumentTypeError(f"must be like http://localhost:3000, or * for any, not {text!r:.60}")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)  # browsers leave the usual port out


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ArgumentTypeError(f"must be a JSON object, not {text!r:.60}")


def _budget(text: str) -> int | None:
    return None if text.strip() == "-1" else options.integer(0)(text)


def _parallel(text: str) -> int:
    try:
        return 0 if options.word(text) == "auto" else options.integer(1, MAX_DECODE_TOKENS)(text)
    except ArgumentTypeError:
        raise ArgumentTypeError(
            f"must be an integer from 1 to {MAX_DECODE_TOKENS}, or auto, not {text!r:.60}"
        ) from None


def _conversation_bytes(text: str) -> int | None:
    with suppress(InputError):
        budget = parse_budget(text)
        if budget.unit == "auto":
            return None
        if budget.unit == "bytes" or not budget.amount:
            return int(budget.amount)
    raise ArgumentTypeError(f"must be a size such as 8GiB, 0, or auto, not {text!r:.60}")


def add_arguments(parser: ArgumentParser) -> None:
    short_flags.add_model(parser, default="a small Granite")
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
    parser.add_argument(
        "--parallel", "-np", type=_parallel, default="auto", metavar="N", help="requests that decode together (auto)"
    )
    parser.add_argument(
        "--conversation-cache",
        type=_conversation_bytes,
        metavar="SIZE",
        help="memory for the KV cache of earlier conversations (auto: up to 8GiB)",
    )
    parser.add_argument(
        "--cors-origin", type=_origin, action="append", metavar="ORIGIN", help="let this origin's web pages in"
    )
    parser.add_argument("--alias", metavar="NAME", help="the model's name in the API (default: its file's)")
    chat = parser.add_argument_group("chat")
    chat.add_argument("--chat-template-file", metavar="FILE", help="a Jinja template, in place of the model file's")
    chat.add_argument("--chat-template-kwargs", type=_json_object, metavar="JSON", help="variables for the template")
    chat.add_argument(
        "--reasoning-format",
        type=options.word,
        choices=("auto", "none"),
        default="auto",
        help="auto returns reasoning apart from the text, and none leaves it there",
    )
    chat.add_argument("--reasoning-budget", type=_budget, metavar="N", help="most tokens of reasoning; -1 is no limit")
    options.add_sampling(parser, "sampling, where a request does not say", Sampling(temperature=1.0))
    options.add_loading(parser)
    options.add_draft(parser)
    options.add_context(parser)


def _key(arguments: Namespace) -> str | None:
    """Returns the API key, if any. An empty one, as from a script's unset variable, must not leave the server open."""
    is_flag = arguments.api_key is not None
    key: str | None = arguments.api_key if is_flag else os.environ.get(KEY_VARIABLE)
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise InputError(f"{'--api-key' if is_flag else KEY_VARIABLE} must be visible ASCII, not empty, with no spaces")
    return key


def _template(arguments: Namespace, pending: PendingModel) -> ChatTemplate | None:
    """Returns the chat template. One of the user's own is tried now, so that a mistake does not wait for a request."""
    metadata, tokenizer = pending.file.metadata, pending.tokenizer
    if arguments.chat_template_file is None:
        return ChatTemplate(metadata, tokenizer) if has_chat_template(metadata) else None
    source = read_text(arguments.chat_template_file)
    try:
        template = ChatTemplate(metadata, tokenizer, source)
        trial = Conversation([Message("user", "?")], template_variables=arguments.chat_template_kwargs or {})
        template.prompt(trial, pending.network.vocabulary)
    except StrataError as error:
        raise InputError(f"cannot use {arguments.chat_template_file!r}: {error}") from None
    return template


def _announce(name: str, url: str) -> None:
    note(f"to try the model and watch its cache, open {url.removesuffix('v1')} in a browser")
    note(f"serving {name} at {url}")


def execute(arguments: Namespace) -> None:
    if missing := [name for name in ("starlette", "uvicorn", "prometheus_client") if find_spec(name) is None]:
        raise StrataError(f"`strata serve` needs {' and '.join(missing)}: pip install 'strata-core[serve]'")
    from strata_core.protocols.request import Defaults
    from strata_core.serve.access import Access, base_url, is_loopback, listen
    from strata_core.serve.app import build_app
    from strata_core.serve.server import Server
    from strata_core.serve.worker import Worker

    key = _key(arguments)
    options.check_sampling(arguments)
    with listen(arguments.host, arguments.port) as listener:
        access = Access(key, arguments.host, is_loopback(listener), arguments.cors_origin or ())
        if key is None and not access.is_loopback:
            note(f"warning: anyone who can reach this machine can use the model: set {KEY_VARIABLE} to require a key")
        pending = PendingModel(
            arguments, arguments.draft, arguments.draft_model, arguments.parallel, arguments.conversation_cache
        )
        defaults = Defaults(
            options.sampling(arguments, pending.file.metadata),
            separates_reasoning=arguments.reasoning_format != "none",
            reasoning_budget=arguments.reasoning_budget,
            template_variables=arguments.chat_template_kwargs or {},
        )
        name = arguments.alias or pending.file.name
        template = _template(arguments, pending)
        with pending.load(arguments.max_context) as model:
            worker = Worker(model, Prompter(model, pending.tokenizer, template), arguments.max_queue)
            app = build_app(worker, name, access, defaults)
            server = Server(worker, app, lambda: _announce(name, base_url(listener)))
            gc.freeze()  # or a full collection would walk the vocabulary in the middle of some request
            gc.set_threshold(_YOUNG_OBJECTS)
            server.run([listener])
    if server.was_interrupted:
        raise KeyboardInterrupt
