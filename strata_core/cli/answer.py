"""Streams a model's answer to stdout, and measures it."""

from collections.abc import Iterator
from time import perf_counter

from strata_core.cli.output import note, show
from strata_core.engine.engine import Engine
from strata_core.engine.sampler import Sampler, Sampling
from strata_core.text.tokenizer import Tokenizer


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
        """Unless `is_exact`, the KV of earlier answers is reused too."""
        self._model, self._tokenizer, self._limit, self._stats_before = model, tokenizer, limit, model.stats
        stop_ids = tokenizer.stop_ids if tokenizer else frozenset()
        self._request = model.request(prompt, limit, Sampler(sampling), stop_ids, is_exact)
        self._tokens = model.ids(self._request)
        self._steps: list[float] = []  # seconds: the first is the prefill, and each other decodes one token
        self._drafts_before = model.scheduler.drafted, model.scheduler.accepted
        self.generated: list[int] = []

    def tokens(self) -> Iterator[int]:
        while len(self.generated) != self._limit:
            start = perf_counter()
            token = next(self._tokens, None)
            self._steps.append(perf_counter() - start)
            if token is None:
                return
            self.generated.append(token)
            yield token

    def stream(self, tokens: Iterator[int]) -> None:
        """Prints the tokens as text, or as ids if there is no tokenizer."""
        ids = (f"{',' * bool(index)}{token}" for index, token in enumerate(tokens))
        piece = "\n"
        try:
            for piece in self._tokenizer.pieces(tokens) if self._tokenizer else ids:
                show(piece, end="")
        finally:  # an error, or the next prompt, then starts on a line of its own
            if not piece.endswith("\n"):
                show()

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
