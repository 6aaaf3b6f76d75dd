"""The engine: a model on a device, and the generations that take turns in its one sequence."""

import logging
from collections import abc

import numpy as np
from numpy.typing import NDArray

from strata_core.engine.context_plan import MAX_CONTEXT
from strata_core.engine.drafters import Drafter, LookupDrafter, MtpDrafter
from strata_core.engine.executor import LostStepError
from strata_core.engine.handle import Handle
from strata_core.engine.model_memory import ModelMemory
from strata_core.engine.request import Request
from strata_core.engine.runner import ModelRunner
from strata_core.engine.sampler import Sampler, Sampling, TokenScore, score
from strata_core.engine.sequence import Sequence
from strata_core.experts.profiles.history import History
from strata_core.experts.stats import TIERS, CacheStats
from strata_core.models.architectures import Network
from strata_core.runtime.backend import Backend
from strata_core.text.chat import ChatTemplate, has_chat_template
from strata_core.text.conversation import Conversation, Message
from strata_core.text.tokenizer import Tokenizer
from strata_core.util.checks import checked_array, checked_integer
from strata_core.util.errors import InputError

DRAFTS = ("off", "lookup", "mtp")


def checked_ids(given: abc.Sequence[int], vocabulary: int) -> list[int]:
    ids = checked_array(given, "the list of token ids", "iu", (None,))
    if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise InputError(f"token id {outside[0]} is out of range: the vocabulary has {vocabulary:,}")
    return [int(token) for token in ids]


class Engine(Handle):
    """A loaded model. A lock guards its methods, but whoever uses its `sequence` directly must be its only user."""

    def __init__(
        self,
        backend: Backend,
        network: Network,
        request: Request,
        max_context: int | None,
        history: History,
        draft: str,
    ) -> None:
        """A `max_context` of None is the model's own, as far as memory allows."""
        super().__init__(backend)
        with self._opening():
            self.backend, self.network, self.metadata = backend, network, network.weights.file.metadata
            self._at_close.callback(history.close)
            if max_context and max_context > (
                trained := network.weights.file.integer("{arch}.context_length", max_context)
            ):
                logging.getLogger("strata").warning(
                    f"max_context is {max_context:,}, but the model is for {trained:,} tokens: more may make no sense"
                )
            memory = ModelMemory(backend, network, request, max_context, drafts=draft != "off")
            memory.plan.announce(backend)
            self.runner = ModelRunner(memory, history)
            self.sequence = Sequence(self.runner)
            self._draft, self.drafted, self.accepted = draft, 0, 0
            self._tokenizer: Tokenizer | None = None
            self._template: ChatTemplate | None = None
            self._holder: object = None  # the generation whose tokens the sequence holds

    def _closed_error(self) -> InputError:
        return InputError("this Model has been closed")

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer is made at its first use, since a model whose vocabulary we cannot read still takes ids."""
        with self._in_use():
            self._tokenizer = self._tokenizer or Tokenizer(self.metadata)
            return self._tokenizer

    @property
    def template(self) -> ChatTemplate | None:
        with self._in_use():
            if not self._template and has_chat_template(self.metadata):
                self._template = ChatTemplate(self.metadata, self.tokenizer)
                self._at_close.callback(self._template.close)
            return self._template

    def chat_ids(self, text: str) -> list[int]:
        """Tokenizes a user's turn, or plain text if the model has no chat template."""
        with self._in_use():
            if not self.template:
                return self.tokenizer.encode(text)
            return self.template.prompt(Conversation([Message("user", text)]), self.network.vocabulary).ids

    @property
    def stats(self) -> CacheStats:
        with self._in_use():
            experts = self.runner.executor.experts
            return experts.cache.stats if experts else CacheStats(bytes_by_tier=dict.fromkeys(TIERS, 0))

    def emptied(self) -> Sequence:
        """Returns the sequence, with no tokens in it."""
        self._holder = None
        self.sequence.clear()
        return self.sequence

    def logits(self, ids: abc.Sequence[int]) -> NDArray[np.float32]:
        with self._in_use():
            ids, sequence = checked_ids(ids, self.network.vocabulary), self.emptied()
            sequence.require_room(len(ids))
            logits, done = np.empty((len(ids), self.network.vocabulary), np.float32), 0
            for rows in sequence.prefill_with_logits(ids):
                logits[done : done + len(rows)] = rows
                done += len(rows)
            return logits

    def prompt_scores(self, ids: list[int], alternatives: int) -> abc.Iterator[list[TokenScore]]:
        """Yields the scores of a prompt's tokens, a few at a time. The model stays locked until the last."""
        with self._in_use():
            yield [TokenScore(ids[0], None)]
            targets = iter(ids[1:])
            for rows in self.emptied().prefill_with_logits(ids):
                yield [score(row, token, alternatives) for row, token in zip(rows, targets, strict=False)]

    def prefill_plan(self, prompt: list[int]) -> tuple[int, int]:
        """Returns how many of a prompt's tokens the KV cache already holds, and how many others are read at a time."""
        with self._in_use():
            return self.sequence.reusable(prompt), self.sequence.chunk

    def continuation(
        self, prompt: abc.Sequence[int], max_tokens: int | None, sampling: Sampling, stop_ids: frozenset[int]
    ) -> abc.Iterator[int]:
        return self.sample(prompt, max_tokens, Sampler(sampling), stop_ids)

    def sample(
        self, prompt: abc.Sequence[int], max_tokens: int | None, sampler: Sampler, stop_ids: frozenset[int]
    ) -> abc.Iterator[int]:
        """Checks its arguments now, and generates token ids as it is iterated."""
        with self._in_use():
            history = checked_ids(prompt, self.network.vocabulary)
            if not history:
                raise InputError("the prompt is empty")
            limit = MAX_CONTEXT if max_tokens is None else checked_integer(max_tokens, "max_tokens", 0, MAX_CONTEXT)
            self.sequence.require_capacity(len(history) + (0 if max_tokens is None else max(limit - 1, 0)))
            return self._generate(history, limit, sampler, stop_ids, self._drafter(history))

    def _drafter(self, history: list[int]) -> Drafter | None:
        if self._draft == "mtp":
            return MtpDrafter(history, self.sequence, self.backend.settings.integer("DRAFT_CONFIDENCE") / 100)
        return LookupDrafter(history) if self._draft == "lookup" else None

    def _generate(
        self, history: list[int], limit: int, sampler: Sampler, stop_ids: frozenset[int], drafter: Drafter | None
    ) -> abc.Iterator[int]:
        """Every token is drawn from the model's own logits. An accepted draft token only saves a step."""
        prompted = len(history)
        ready, draft = np.empty((0, 0), np.float32), list[int]()  # logits, and the draft tokens that lie between them
        for left in reversed(range(limit)):
            with self._in_use():
                sequence = self.sequence
                if self._holder is history and not len(ready):
                    try:
                        draft = drafter.draft(min(left, sequence.capacity - len(history))) if drafter else []
                        ready = sequence.decode([history[-1], *draft], 1 + len(draft), has_draft=bool(draft))
                        self.drafted += len(draft)
                    except LostStepError:
                        self._holder = None
                if self._holder is not history:  # also at the first token, and after any other use of the model
                    self._holder = history
                    ready, draft = sequence.restore(history[:prompted], history[prompted:]), []
                token = sampler.pick(ready[0], history)
                if draft[:1] == [token]:
                    ready, draft, self.accepted = ready[1:], draft[1:], self.accepted + 1
                else:
                    sequence.reject(len(draft))
                    ready = ready[:0]
            if token in stop_ids:
                return
            history.append(token)
            yield token
