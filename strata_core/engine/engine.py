"""A model on a device, and the generations that take turns in its context."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from strata_core.engine.handle import Handle, checked_array, checked_integer
from strata_core.engine.lookup import Lookup
from strata_core.engine.mtp import Mtp
from strata_core.engine.request import Request
from strata_core.engine.sampler import Sampler, Sampling
from strata_core.engine.sequence import Context
from strata_core.experts.history import History
from strata_core.experts.runner import LostStepError
from strata_core.experts.stats import CacheStats
from strata_core.models.base import Transformer
from strata_core.runtime.backend import Backend
from strata_core.text.chat import chat_ids
from strata_core.text.tokenizer import Tokenizer
from strata_core.util.errors import InputError
from strata_core.weights.gguf_file import ModelFile

MAX_CONTEXT = 1 << 22
DEFAULT_CONTEXT = 8192
DRAFTS = ("off", "lookup", "mtp")


def checked_ids(given: Sequence[int], vocabulary: int) -> list[int]:
    ids = checked_array(given, "the list of token ids", "iu", (None,))
    if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise InputError(f"token id {outside[0]} is out of range: the vocabulary has {vocabulary:,}")
    return [int(token) for token in ids]


class Engine(Handle):
    """Its methods take turns. Whoever uses its `context` directly must be its only user."""

    def __init__(
        self,
        backend: Backend,
        file: ModelFile,
        network: Transformer,
        request: Request,
        capacity: int,
        history: History,
        draft: str,
    ) -> None:
        super().__init__(backend)
        with self._opening():
            self.backend, self.metadata, self.network = backend, file.metadata, network
            self._at_close.callback(history.close)
            if capacity > (trained := file.integer("{arch}.context_length", capacity)):
                logging.getLogger("strata").warning(
                    f"max_context is {capacity:,}, but the model is for {trained:,} tokens: more may make no sense"
                )
            self.context = Context(backend, network, request, capacity, speculates=draft != "off")
            self._draft, self.guessed, self.accepted = draft, 0, 0
            self._tokenizer: Tokenizer | None = None
            self._holder: object = None  # the generation whose tokens the context holds
            network.start(history)

    def _closed_error(self) -> InputError:
        return InputError("this Model has been closed")

    @property
    def tokenizer(self) -> Tokenizer:
        """Made at its first use, since a model whose vocabulary we cannot read still takes ids."""
        with self._in_use():
            self._tokenizer = self._tokenizer or Tokenizer(self.metadata)
            return self._tokenizer

    def chat_ids(self, text: str) -> list[int]:
        with self._in_use():
            return chat_ids(self.metadata, self.tokenizer, text)

    @property
    def stats(self) -> CacheStats:
        with self._in_use():
            return self.network.routed.cache.stats

    def emptied(self) -> Context:
        self._holder = None
        self.context.clear()
        return self.context

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        with self._in_use():
            ids, context = checked_ids(ids, self.network.vocabulary), self.emptied()
            context.require_room(len(ids))
            logits, done = np.empty((len(ids), self.network.vocabulary), np.float32), 0
            for rows in context.scored_prompt(ids):
                logits[done : done + len(rows)] = rows
                done += len(rows)
            return logits

    def continuation(
        self, prompt: Sequence[int], max_tokens: int | None, sampling: Sampling, stop_ids: frozenset[int]
    ) -> Iterator[int]:
        """Checks its arguments now, and computes as it is iterated."""
        with self._in_use():
            history = checked_ids(prompt, self.network.vocabulary)
            if not history:
                raise InputError("the prompt is empty")
            limit = MAX_CONTEXT if max_tokens is None else checked_integer(max_tokens, "max_tokens", 0, MAX_CONTEXT)
            self.context.require_capacity(len(history) + (0 if max_tokens is None else max(limit - 1, 0)))
            return self._decode(history, limit, Sampler(sampling), stop_ids, self._guesser(history))

    def _guesser(self, history: list[int]) -> Lookup | Mtp | None:
        if self._draft == "mtp":
            return Mtp(history, self.context, self.backend.settings.integer("DRAFT_CONFIDENCE") / 100)
        return Lookup(history) if self._draft == "lookup" else None

    def _decode(
        self, history: list[int], limit: int, sampler: Sampler, stop_ids: frozenset[int], guesser: Lookup | Mtp | None
    ) -> Iterator[int]:
        """Every token is drawn from the model's own logits. A right guess only means that the next are ready."""
        prompted = len(history)
        ready, guessed = np.empty((0, 0), np.float32), list[int]()  # logits, and the tokens that lie between them
        for left in reversed(range(limit)):
            with self._in_use():
                context = self.context
                if self._holder is history and not len(ready):
                    try:
                        guessed = guesser.guess(min(left, context.capacity - len(history))) if guesser else []
                        ready = context.window([history[-1], *guessed], 1 + len(guessed), is_guess=bool(guessed))
                        self.guessed += len(guessed)
                    except LostStepError:
                        self._holder = None
                if self._holder is not history:  # also at the first token, and after any other use of the model
                    self._holder = history
                    ready, guessed = context.restore(history[:prompted], history[prompted:]), []
                token = sampler.pick(ready[0], history)
                if guessed[:1] == [token]:
                    ready, guessed, self.accepted = ready[1:], guessed[1:], self.accepted + 1
                else:
                    context.reject(len(guessed))
                    ready = ready[:0]
            if token in stop_ids:
                return
            history.append(token)
            yield token
