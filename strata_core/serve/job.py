"""A query from its admission to its end."""

import asyncio
import threading
from collections.abc import AsyncIterator
from time import monotonic

from strata_core.engine.generation import Generation
from strata_core.engine.query import Delta, Query
from strata_core.serve.errors import ApiError

_SILENCE_SECONDS = 10  # proxies and clients give up on a stream that says nothing, as in a long prefill


class Job:
    """Deltas wait here, so a slow reader never holds up the model. `name` is the route, for the log."""

    def __init__(self, query: Query, name: str) -> None:
        self.query, self.name = query, name
        self.generation: Generation | None = None
        self.has_ended = threading.Event()
        self.has_taken_deltas = threading.Event()  # its reader has dealt with the first
        self.arrived = monotonic()
        self.first_token = self.last_token = 0.0  # the model's thread sets these times
        self._error: ApiError | None = None
        self._deltas: list[Delta] = []
        self._changed = asyncio.Event()

    def add(self, delta: Delta) -> None:
        self._deltas.append(delta)
        self._changed.set()

    def accept(self, generation: Generation) -> None:
        self.generation = generation
        self._changed.set()

    def end(self, error: ApiError | None) -> None:
        self._error = error
        self.has_ended.set()
        self._changed.set()

    async def accepted(self) -> Generation:
        """Waits for the prompt's check, which comes before the job's turn, and raises if the prompt is refused."""
        await self._changed.wait()
        if self.generation is None:
            assert self._error is not None
            raise self._error
        return self.generation

    async def batches(self) -> AsyncIterator[list[Delta]]:
        """Yields the deltas that have arrived, or none after a silence, and then raises if the job was cut short."""
        while self._deltas or not self.has_ended.is_set():
            if self._deltas:
                deltas, self._deltas = self._deltas, []
                yield deltas
                self.has_taken_deltas.set()
                continue
            self._changed.clear()
            try:
                async with asyncio.timeout(_SILENCE_SECONDS):
                    await self._changed.wait()
            except TimeoutError:
                yield []
        if self._error:
            raise self._error

    @property
    def decode_rate(self) -> float:
        """Tokens a second since the first, or 0."""
        seconds = self.last_token - self.first_token
        return (
            (self.generation.usage.generated - 1) / seconds if self.generation and self.first_token and seconds else 0
        )

    def summary(self, outcome: str) -> str:
        """Returns the job's line in the log."""
        head = f"{self.name} {outcome}" + (f" ({self._error})" if self._error else "")
        if not (self.generation and self.first_token):
            return head
        usage, decode = self.generation.usage, self.decode_rate
        started = self.generation.started or self.arrived
        prefill = (usage.prompt - usage.cached) / (self.first_token - started)
        return (
            f"{head}: prompt {usage.prompt:,} tokens, {usage.cached:,} reused, at {prefill:,.1f} tok/s; "
            f"generated {usage.generated:,}{f' at {decode:,.1f} tok/s' if decode else ''}; "
            f"waited {started - self.arrived:.2f} s"
        )
