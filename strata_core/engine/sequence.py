"""A sequence of tokens held in a model's memory, and the steps that extend it."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from strata_core.engine.request import Request
from strata_core.models.base import Transformer
from strata_core.nn.step import Batch, Span
from strata_core.ops import MAX_GEMV_TOKENS, Copy, Operation
from strata_core.runtime.backend import Backend
from strata_core.runtime.command_list import CommandCache
from strata_core.runtime.memory import Memory
from strata_core.util.errors import InputError, StrataError

_HEADER_BYTES = 16  # a step's input starts with its position
_KEPT_STEPS = 48
_PROMPT_TAIL = 8  # a template may rewrite this many of a prompt's last tokens once they have been answered


class _Snapshot:
    """A copy of a recurrent model's state, after `length` tokens."""

    def __init__(self, memory: Memory, states: Sequence[Span]) -> None:
        self._memory, self.length = memory, 0
        self._copies = {state: memory.allocate(state.nbytes, "recurrent state") for state in states}

    def save(self, length: int) -> None:
        self.length = 0  # until it is whole
        for state, copy in self._copies.items():
            self._memory.copy(copy, state.address, state.nbytes)
        self.length = length

    def restore(self) -> None:
        for state, copy in self._copies.items():
            self._memory.copy(state.address, copy, state.nbytes)


class Context:
    """Arrays that it returns are views of pinned memory, valid until its next call.

    Keys and values can be cut back to any length. A recurrent state can only go back to a snapshot: one from near the
    last prompt's end, and if `speculates`, one from before the last window that was a guess. From there, only the
    recurrences are replayed for the tokens that were right.
    """

    def __init__(
        self, backend: Backend, network: Transformer, request: Request, capacity: int, speculates: bool = False
    ) -> None:
        self.capacity, self._ids = capacity, list[int]()
        # Only tokens that were read as a prompt may serve another prompt, since a window's kernels round differently.
        self._prompted = 0
        self._backend, self._network, self._steps = backend, network, CommandCache(backend.record, _KEPT_STEPS)
        self._replays, self._drafts = (CommandCache(backend.record, MAX_GEMV_TOKENS) for _ in range(2))
        network.allocate(backend, request, capacity)
        states = network.states
        network.routed.steps_can_repeat = not states
        self._at_prompt = _Snapshot(backend.memory, states) if states else None
        self._at_guess = _Snapshot(backend.memory, states) if states and speculates else None
        self._logits = backend.memory.allocate_pinned((MAX_GEMV_TOKENS, network.vocabulary), np.float32, "logits")
        network.plan(request, capacity, self._take_work_space)
        self.chunk = network.routed.plan.chunk

    def _take_work_space(self, chunk: int) -> None:
        memory = self._backend.memory
        self._input = memory.allocate_pinned((_HEADER_BYTES + self._network.input_bytes(chunk),), np.uint8, "input")
        self._position = self._input[:4].view(np.int32)
        self._input_on_device = memory.allocate(self._input.nbytes, "work space")

    @property
    def length(self) -> int:
        return len(self._ids)

    def require_capacity(self, tokens: int) -> None:
        if tokens > self.capacity:
            raise InputError(f"{tokens:,} tokens overflow the context of {self.capacity:,}: raise max_context")

    def require_room(self, tokens: int) -> None:
        self.require_capacity(self.length + tokens)

    def reusable(self, prompt: Sequence[int]) -> int:
        """How many of a prompt's first tokens need not be read again. The last always must, for its logits."""
        most = min(self._prompted, len(prompt) - 1)
        shared = next((index for index in range(most) if self._ids[index] != prompt[index]), most)
        if not self._at_prompt:
            return shared
        return self._at_prompt.length if self._at_prompt.length <= shared else 0

    def _cut(self, length: int, snapshot: _Snapshot | None) -> None:
        if self._at_prompt and length < self._at_prompt.length:
            self._at_prompt.length = 0
        self._prompted = min(self._prompted, length)
        del self._ids[length:]
        if snapshot and snapshot.length:  # at position 0 the kernels ignore the state
            snapshot.restore()

    def clear(self) -> None:
        self._cut(0, None)

    def reject(self, count: int) -> None:
        """Takes back the last tokens of the guess that has just run, though not its first."""
        if count:
            self._cut(self.length - count, self._at_guess)
            if self._at_guess:
                self._replays.get(self._replay, self.length - self._at_guess.length).run()

    def _replay(self, tokens: int) -> Iterator[Operation]:
        return self._network.replay(Batch(tokens, self._input_on_device, False))

    def _take_input(self, tokens: int) -> Operation:
        words = (_HEADER_BYTES + self._network.input_bytes(tokens)) // 4
        return Copy(self._input.ctypes.data, self._input_on_device, words)

    def _draft(self, tokens: int, is_prefill: bool, is_first: bool) -> Iterator[Operation]:
        given = self._input_on_device
        yield self._take_input(tokens)
        yield from self._network.draft(given + _HEADER_BYTES, Batch(tokens, given, is_prefill), is_first)
        yield from self._predict(0, tokens)

    def draft(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """The MTP head's logits after `ids`, which are not added. The last call must have had all but their last."""
        self.require_room(len(ids))
        self._position[0] = self.length + len(ids) - 1
        self._network.write_input(self._input[_HEADER_BYTES:], ids, len(ids) - 1, is_draft=True)
        self._network.routed.run(self._drafts, self._draft, 1, False, len(ids) == 1)
        logits: NDArray[np.float32] = self._logits[0]
        return logits

    def _forward(self, tokens: int, is_prefill: bool, predicted: int) -> Iterator[Operation]:
        given = self._input_on_device
        yield self._take_input(tokens)
        yield from self._network.forward(given + _HEADER_BYTES, Batch(tokens, given, is_prefill))
        if predicted:
            yield from self._predict(tokens - predicted, predicted)

    def _predict(self, first: int, tokens: int) -> Iterator[Operation]:
        yield from self._network.predict(first, tokens)
        yield Copy(self._network.logits, self._logits.ctypes.data, self._logits[:tokens].size)

    def _run(self, ids: Sequence[int], is_prefill: bool, predicted: int) -> NDArray[np.float32]:
        """If it is interrupted, only `clear` or `restore` may follow."""
        first = self._position[0] = self.length
        self._ids.extend(ids)
        self._network.write_input(self._input[_HEADER_BYTES:], self._ids, first)
        self._network.routed.run(self._steps, self._forward, len(ids), is_prefill, predicted)
        if is_prefill and self._prompted == first:
            self._prompted = self.length
        return self._logits[:predicted]

    def window(self, ids: Sequence[int], predicted: int = 1, is_guess: bool = False) -> NDArray[np.float32]:
        """Decode up to MAX_GEMV_TOKENS tokens in one step, and return the logits after the last `predicted` of them."""
        self.require_room(len(ids))
        if is_guess and self._at_guess:
            self._at_guess.save(self.length)
        return self._run(ids, False, predicted)

    def prompt(self, ids: Sequence[int], predicted: int = 1) -> NDArray[np.float32]:
        """Read any number of tokens, and return the logits after the last as [1, vocabulary]."""
        self.require_room(len(ids))
        for first in range(0, len(ids), self.chunk):
            self._run(ids[first : first + self.chunk], True, predicted if first + self.chunk >= len(ids) else 0)
        return self._logits[:predicted]

    def restore(self, prompt: Sequence[int], generated: Sequence[int]) -> NDArray[np.float32]:
        """Hold just these tokens, with the bits that an unbroken generation has, and return the last one's logits."""
        reused = self.reusable(prompt)
        self._cut(reused, self._at_prompt)
        settled = (len(prompt) - _PROMPT_TAIL) // self._network.cut_multiple * self._network.cut_multiple
        if self._at_prompt and settled > reused:
            self.prompt(prompt[reused:settled], predicted=0)
            self._at_prompt.save(self.length)
        logits = self.prompt(prompt[self.length :])
        for first in range(0, len(generated), MAX_GEMV_TOKENS):
            logits = self.window(
                generated[first : first + MAX_GEMV_TOKENS], int(first + MAX_GEMV_TOKENS >= len(generated))
            )
        return logits

    def scored_prompt(self, ids: Sequence[int]) -> Iterator[NDArray[np.float32]]:
        """Read a prompt, and yield the logits after every token, a few rows at a time."""
        self.require_room(len(ids))
        for first in range(0, len(ids), self.chunk):
            chunk = ids[first : first + self.chunk]
            self._run(chunk, True, 0)
            for row in range(0, len(chunk), MAX_GEMV_TOKENS):
                count = min(MAX_GEMV_TOKENS, len(chunk) - row)
                self._backend.record(self._predict(row, count)).run()
                if not np.isfinite(rows := self._logits[:count]).all():
                    raise StrataError("the model gave logits that are not finite; its weights may be damaged")
                yield rows
