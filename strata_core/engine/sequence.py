"""A sequence of tokens in a model's cache, and the prefill and decode steps that extend it."""

from collections import abc

import numpy as np
from numpy.typing import NDArray

from strata_core.engine.runner import Logits, ModelRunner
from strata_core.engine.tracing import MAX_DECODE_TOKENS
from strata_core.kv.prefix import CachedTokens
from strata_core.nn.step import MAX_LOGIT_ROWS
from strata_core.util.errors import InputError, StrataError

_PROMPT_TAIL = 8  # a template may rewrite this many of a prompt's last tokens once they have been answered
_AT_PROMPT, _AT_DRAFT = 0, 1  # a recurrent model's checkpoints: near the last prompt's end, and before the last draft


class Sequence:
    """The tokens in a model's KV cache. The logits that it returns are valid until its next call."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._pager, self._cached = runner, runner.pager, CachedTokens(runner.is_recurrent)
        self.capacity, self.chunk = runner.context.tokens, runner.plan.chunk
        self._draft_start = 0

    @property
    def length(self) -> int:
        return len(self._cached.ids)

    def require_capacity(self, tokens: int) -> None:
        if tokens > self.capacity:
            remedy = self._runner.context.remedy("max_context")
            raise InputError(f"{tokens:,} tokens overflow the context of {self.capacity:,}: {remedy}")

    def require_room(self, tokens: int) -> None:
        self.require_capacity(self.length + tokens)

    def reusable(self, prompt: abc.Sequence[int]) -> int:
        shared = self._cached.reusable(prompt)
        return shared if self._pager.can_resume(shared) else 0

    def _rewind(self, length: int) -> None:
        self._pager.rewind()
        self._cached.truncate(length)

    def clear(self) -> None:
        self._rewind(0)  # at position 0 the kernels ignore a recurrent state

    def _run(self, ids: abc.Sequence[int], is_prefill: bool, logit_rows: int) -> Logits:
        """Runs one step on these tokens. If that is interrupted, only `clear` or `restore` may follow."""
        first = self.length
        if first + len(ids) > self._pager.covered:
            self._pager.cover(first, first + len(ids), self._cached.prefilled)
        self._cached.ids.extend(ids)
        logits = self._runner.forward(self._cached.ids, first, is_prefill, logit_rows)
        if is_prefill:
            self._cached.mark_prefilled(first)
        return logits

    def prefill(self, ids: abc.Sequence[int], logit_rows: int = 1) -> Logits:
        """Adds any number of tokens, a chunk at a time, and returns the logits after the last few."""
        self.require_room(len(ids))
        *earlier, last = (ids[first : first + self.chunk] for first in range(0, len(ids), self.chunk))
        for chunk in earlier:
            self._run(chunk, True, 0)
        return self._run(last, True, logit_rows)

    def prefill_with_logits(self, ids: abc.Sequence[int]) -> abc.Iterator[Logits]:
        """Adds tokens as `prefill` does, and yields the logits after every one, a few rows at a time."""
        self.require_room(len(ids))
        for first in range(0, len(ids), self.chunk):
            self._run(chunk := ids[first : first + self.chunk], True, 0)
            for row in range(0, len(chunk), MAX_LOGIT_ROWS):
                logits = self._runner.prefill_logits(range(row, min(row + MAX_LOGIT_ROWS, len(chunk))))
                if not np.isfinite(logits).all():
                    raise StrataError("the model gave logits that are not finite; its weights may be damaged")
                yield logits

    def decode(self, ids: abc.Sequence[int], logit_rows: int = 1, has_draft: bool = False) -> Logits:
        """Adds up to MAX_DECODE_TOKENS in one step, and returns the logits after the last few."""
        self.require_room(len(ids))
        if has_draft and self._runner.is_recurrent:
            self._runner.save_state(_AT_DRAFT)
            self._draft_start = self.length
        return self._run(ids, False, logit_rows)

    def reject(self, count: int) -> None:
        """Takes back the last tokens of the decode step with a draft that has just run, though not its first."""
        if count:
            self._cached.truncate(self.length - count)
            if self._runner.is_recurrent:
                self._runner.restore_state(_AT_DRAFT)
                self._runner.replay(self._draft_start, self.length - self._draft_start)

    def draft(self, ids: abc.Sequence[int]) -> NDArray[np.float32]:
        """Returns the MTP head's logits after `ids`, which are not added. The last call had all but their last."""
        self.require_room(len(ids))
        if (stop := self.length + len(ids)) > self._pager.covered:
            self._pager.cover(self.length, stop, self._cached.prefilled)
        return np.asarray(self._runner.draft(ids[-1], stop - 1, is_first=len(ids) == 1)[0])

    def restore(self, prompt: abc.Sequence[int], generated: abc.Sequence[int]) -> Logits:
        """Holds just these tokens, with the bits that an unbroken generation has, and returns the last one's logits."""
        runner, cached, reused = self._runner, self._cached, self.reusable(prompt)
        self._rewind(reused)
        if runner.is_recurrent:
            if reused:
                runner.restore_state(_AT_PROMPT)
            if (settled := (len(prompt) - _PROMPT_TAIL) // runner.chunk_multiple * runner.chunk_multiple) > reused:
                self.prefill(prompt[reused:settled], logit_rows=0)
                cached.checkpoint = 0  # until the copy is whole
                runner.save_state(_AT_PROMPT)
                cached.checkpoint = settled
        logits = self.prefill(prompt[self.length :])
        for first in range(0, len(generated), MAX_DECODE_TOKENS):
            is_last = first + MAX_DECODE_TOKENS >= len(generated)
            logits = self.decode(generated[first : first + MAX_DECODE_TOKENS], int(is_last))
        return logits
