"""Streams a model's answer to stdout, and measures it."""

from collections.abc import Callable, Iterable, Iterator
from time import perf_counter

from strata_core.cli.output import note, show
from strata_core.engine.engine import Engine, checked_ids
from strata_core.engine.sampler import Sampler, Sampling
from strata_core.text.tokenizer import Tokenizer
from strata_core.util.progress import progress


def stream(pieces: Iterable[str], write: Callable[[str, str], None] = show) -> str:
    """Prints text as it arrives, ends its last line, and returns it."""
    written = []
    try:
        for piece in pieces:
            written.append(piece)
            write(piece, "")
    finally:  # an error, or the next prompt, then starts on a line of its own
        if written and not written[-1].endswith("\n"):
            write("", "\n")
    return "".join(written)


class Answer:
    """One generated answer. Only time in the model counts, so a slow reader of the output changes no speed."""

    def __init__(
        self,
        model: Engine,
        tokenizer: Tokenizer | None,
        prompt: list[int],
        limit: int | None,
        sampling: Sampling,
        is_exact: bool = True,
    ) -> None:
        """Unless `is_exact`, it is a chat's turn, which reuses the KV of earlier answers too."""
        self._model, self._tokenizer, self._limit, self._stats_before = model, tokenizer, limit, model.stats
        stop_ids = tokenizer.stop_ids if tokenizer else frozenset()
        separators = tokenizer.separators if tokenizer and not is_exact else ()
        ids = checked_ids(prompt, model.network.vocabulary)
        self._request = model.request(ids, limit, Sampler(sampling), stop_ids, is_exact, separators)
        self._sampled = model.tokens(self._request, waits=False)
        self._steps: list[float] = []  # seconds: the first is the prefill, and each other decodes one token
        self._drafts_before = model.scheduler.drafted, model.scheduler.accepted
        self.generated: list[int] = []

    def _next(self, after_step: Callable[[], None] = lambda: None) -> int | None:
        for sampled in self._sampled:
            if sampled:
                return sampled[0]
            self._model.step(self._request)
            after_step()
        return None

    def _first(self) -> int | None:
        """Reads the prompt, with a progress bar on a terminal if that takes long."""
        request = self._request
        with progress("reading the prompt", len(request.prompt), "tok", is_transient=True) as bar:

            def update() -> None:
                bar.total = len(request.prompt) - request.reused
                if not request.is_done:
                    bar.update(min(request.sequence.length - request.reused, bar.total) - bar.n)

            return self._next(update)

    def tokens(self) -> Iterator[int]:
        while len(self.generated) != self._limit:
            start = perf_counter()
            token = self._next() if self._steps else self._first()
            self._steps.append(perf_counter() - start)
            if token is None:
                return
            self.generated.append(token)
            yield token

    def show(self) -> None:
        """Prints the tokens as text, or as ids if there is no tokenizer."""
        ids = (f"{',' * bool(index)}{token}" for index, token in enumerate(self.tokens()))
        stream(self._tokenizer.pieces(self.tokens()) if self._tokenizer else ids)

    def summarise(self) -> None:
        first, *others = self._steps
        read = len(self._request.prompt) - self._request.reused
        reused = f", {self._request.reused:,} reused" if self._request.reused else ""
        speed = f" at {len(others) / sum(others):,.1f} tok/s" if others else ""
        drafted, accepted = (
            self._model.scheduler.drafted - self._drafts_before[0],
            self._model.scheduler.accepted - self._drafts_before[1],
        )
        drafts = f", with {accepted:,} of {drafted:,} draft tokens accepted" if drafted else ""
        hits = f"; expert hits: {(self._model.stats - self._stats_before).hit_rate:.1%}"
        note(
            f"prompt: {read:,} at {read / first:,.1f} tok/s{reused}; "
            f"generated: {len(self.generated):,}{speed}{drafts}{hits if self._model.network.experts else ''}"
        )
