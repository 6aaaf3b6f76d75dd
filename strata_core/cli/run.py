"""Answer a prompt, given with -p, -f or --ids, or piped in. With none, chat on the terminal."""

import sys
from argparse import ArgumentParser, Namespace

from strata_core.cli import options, short_flags
from strata_core.cli.answer import Answer
from strata_core.cli.chat import Chat
from strata_core.cli.loading import PendingModel, require_answer_room
from strata_core.cli.output import note
from strata_core.cli.prompt import add_prompt, names_a_prompt, note_unread_input, prompt_text, text_ids
from strata_core.engine.context_plan import context_limit
from strata_core.engine.engine import checked_ids
from strata_core.engine.sampler import Sampling
from strata_core.text.tokenizer import Tokenizer
from strata_core.util.errors import ModelFileError


def add_arguments(parser: ArgumentParser) -> None:
    short_flags.add_model(parser, default="a small Granite")
    add_prompt(parser)
    parser.add_argument(
        "-n", "--max-tokens", type=options.integer(1), metavar="N", help="most tokens to generate (default: no limit)"
    )
    options.add_loading(parser)
    options.add_draft(parser)
    options.add_context(parser)
    options.add_sampling(parser, "sampling", Sampling(temperature=0.7, top_k=40, top_p=0.95))


def _is_chat(arguments: Namespace) -> bool:
    return not names_a_prompt(arguments) and not arguments.raw and bool(sys.stdin) and sys.stdin.isatty()


def _tokenizer_if_any(pending: PendingModel) -> Tokenizer | None:
    try:
        return pending.tokenizer
    except ModelFileError as error:
        if "tokenizer.ggml.tokens" in pending.file.metadata:
            note(f"printing token ids, as {error}")
        return None


def execute(arguments: Namespace) -> None:
    options.check_sampling(arguments)
    if _is_chat(arguments):
        pending = PendingModel(arguments, arguments.draft, arguments.draft_model)
        return Chat(pending, arguments, options.sampling(arguments, pending.file.metadata)).run()
    text, limit = prompt_text(arguments), arguments.max_tokens
    pending = PendingModel(arguments, arguments.draft, arguments.draft_model)
    context = context_limit(pending.file, arguments.max_context)
    if text is not None:
        pending.tokenizer.refuse_far_too_long(text, context)
    ids = checked_ids(arguments.ids if text is None else text_ids(arguments, pending, text), pending.network.vocabulary)
    tokenizer = _tokenizer_if_any(pending)
    require_answer_room(len(ids), limit, context, "prompt")

    with pending.load(arguments.max_context) as model:
        note_unread_input()
        answer = Answer(model, tokenizer, ids, limit, options.sampling(arguments, pending.file.metadata))
        answer.show()
        answer.summarise()
