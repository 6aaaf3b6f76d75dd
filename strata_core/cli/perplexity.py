"""Measure how well a model predicts a text.

The text is cut into whole chunks, each is read from an empty context, and the tokens after each chunk's middle are
scored. This is llama-perplexity's method, so the figures can be compared.
"""

import math
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from itertools import islice

import numpy as np

from strata_core.cli import options, short_flags
from strata_core.cli.loading import PendingModel
from strata_core.cli.output import show, show_json, show_table
from strata_core.cli.prompt import read_file
from strata_core.engine.engine import checked_ids
from strata_core.engine.scores import Score, read_scores, requested_log, scored
from strata_core.engine.sequence import Sequence
from strata_core.util.errors import InputError, StrataError
from strata_core.util.progress import progress

_LEAST_CHUNK = 3  # the shortest with a token after its middle


def add_arguments(parser: ArgumentParser) -> None:
    short_flags.add_model(parser)
    parser.add_argument("-f", "--file", metavar="FILE", help="the text, or - for stdin")
    parser.add_argument(
        "--chunk",
        "-c",
        type=options.integer(_LEAST_CHUNK),
        default=512,
        metavar="N",
        help="tokens in a chunk (%(default)s)",
    )
    parser.add_argument("--chunks", type=options.integer(1), metavar="N", help="stop after this many")
    parser.add_argument("--compare", nargs=2, metavar=("A", "B"), help="compare two STRATA_LOGPOS files, with no model")
    options.add_loading(parser)
    options.add_json(parser)


def _scores(sequence: Sequence, chunk: list[int], first: int) -> list[Score]:
    """Scores each token after the middle one, a few rows of logits at a time. `first` is the chunk's position."""
    middle = len(chunk) // 2
    sequence.prefill(chunk[:middle])
    scores: list[Score] = []
    for rows in sequence.prefill_with_logits(chunk[middle:-1]):
        row = middle + len(scores)
        scores += scored(rows, chunk[row + 1 : row + 1 + len(rows)], first + row)
    return scores


def _mean_loss(scores: Collection[Score], suspect: str) -> float:
    loss = -sum(score.target_log_probability for score in scores) / len(scores)
    if loss > math.log(sys.float_info.max):
        raise StrataError(f"the mean loss is {loss:.3g}, too large for a perplexity; {suspect} may be damaged")
    return loss


def _compare(paths: list[str], as_json: bool) -> None:
    a, b = files = list(map(read_scores, paths))
    differing = 0
    for (line_a, in_a), (line_b, in_b) in zip(a.items(), b.items(), strict=False):
        if in_a.target != in_b.target:
            raise InputError(
                f"the targets differ: line {line_a} of {paths[0]!r} has {in_a.target}, "
                f"and line {line_b} of {paths[1]!r} has {in_b.target}"
            )
        differing += (in_a.target_log_probability, in_a.best) != (in_b.target_log_probability, in_b.best)
    if len(a) != len(b):
        raise InputError(f"the targets differ: {paths[0]!r} has {len(a):,}, and {paths[1]!r} has {len(b):,}")
    found = [(path, math.exp(_mean_loss(file.values(), repr(path)))) for path, file in zip(paths, files, strict=True)]
    if as_json:
        each = [{"path": path, "perplexity": perplexity} for path, perplexity in found]
        return show_json({"files": each, "positions": len(a), "differing": differing})
    show_table((path, f"perplexity {perplexity:,.4f}") for path, perplexity in found)
    show(f"{differing:,} of {len(a):,} positions differ in the target's log-probability or the best id")


def _measure(arguments: Namespace) -> None:
    text, pending = read_file(arguments.file), PendingModel(arguments)
    tokenizer = pending.tokenizer
    needed = arguments.chunks and min(arguments.chunks * arguments.chunk, sys.maxsize)
    ids, bos = np.fromiter(islice(tokenizer.encode_lazily(text), needed), np.int32), tokenizer.encode("")
    checked_ids([ids.max(initial=0)], pending.network.vocabulary)
    size = min(arguments.chunk, len(ids))
    if size < _LEAST_CHUNK:
        raise InputError(f"{arguments.file!r} is too short: it needs {_LEAST_CHUNK} tokens, and has {len(ids)}")
    starts = range(0, len(ids) - size + 1, size)[: arguments.chunks]

    log = requested_log()
    scores: list[Score] = []
    with pending.load(size) as model, progress("scoring", len(starts), "chunk") as bar:
        for first in starts:
            new = _scores(model.emptied(), bos + ids[first + len(bos) : first + size].tolist(), first)
            if log:
                log.append(new)
            scores += new
            bar.update()
    loss = _mean_loss(scores, "the weights")
    method = f"the tokens after the middle of each chunk of {size:,}, read from an empty context"
    if arguments.json:
        counts = {"tokens": len(scores), "chunks": len(starts), "chunk": size}
        return show_json({"perplexity": math.exp(loss), "loss": loss, **counts, "method": method})
    show(f"perplexity {math.exp(loss):,.4f} over {len(scores):,} tokens: {method}")


def execute(arguments: Namespace) -> None:
    if arguments.compare:
        if arguments.model is not None or arguments.file is not None:
            raise InputError("--compare reads two files of scores, so it cannot go with MODEL or -f")
        return _compare(arguments.compare, arguments.json)
    if arguments.model is None or arguments.file is None:
        raise InputError("give MODEL and -f FILE, or --compare A B")
    _measure(arguments)
