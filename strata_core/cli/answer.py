"""Streams a model's answer to stdout, and measures it."""

from collections.abc import Iterator
from time import perf_counter

from strata_core.cli.output import note, show
from strata_core.engine.engine import Engine
from strata_core.engine.sampler import Sampling
from strata_core.text.tokenizer import Tokenizer


class Answer:
    """One generated answer. Only time in the model counts, so a slow reader of the output changes no speed."""

    def __init__(
        self, model: Engine, tokenizer: Tokenizer | None, prompt: list[int], limit: int | None, sampling: Sampling
    ) -> None:
        self._model, self._tokenizer, self._limit, self._stats_before = model, tokenizer, limit, model.stats
        self._tokens = model.continuation(prompt, limit, sampling, tokenizer.stop_ids if tokenizer else frozenset())
        self._reused = model.sequence.reusable(prompt)
        self._read = len(prompt) - self._reused
        self._steps: list[float] = []  # seconds: the first is the prefill, and each other decodes one token
        self._drafts_before = model.drafted, model.accepted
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
        reused = f", {self._reused:,} reused" if self._reused else ""
        speed = f" at {len(others) / sum(others):,.1f} tok/s" if others else ""
        drafted, accepted = (
            self._model.drafted - self._drafts_before[0],
            self._model.accepted - self._drafts_before[1],
        )
        drafts = f", with {accepted:,} of {drafted:,} draft tokens accepted" if drafted else ""
        hits = f"; expert hits: {(self._model.stats - self._stats_before).hit_rate:.1%}"
        note(
            f"prompt: {self._read:,} at {self._read / first:,.1f} tok/s{reused}; "
            f"generated: {len(self.generated):,}{speed}{drafts}{hits if self._model.network.experts else ''}"
        )
