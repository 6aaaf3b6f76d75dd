"""Queues queries for the model, which has a thread of its own so that the event loop is never kept waiting.

Only `Worker._generate` and a Generation's methods run outside the event loop's thread.
"""

import asyncio
import logging
import threading
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from strata_core.engine.engine import Engine
from strata_core.serve.errors import ApiError
from strata_core.serve.generation import Generation, Usage
from strata_core.serve.queries import Query
from strata_core.text.tokenizer import Tokenizer
from strata_core.util.errors import InputError, StrataError

_STATS_SECONDS = 1.0  # reading the cache's totals waits for the device, so it is not done for every token


class Job:
    """A query from its admission to its end. Its text waits here, so a slow reader never holds up the model."""

    def __init__(self, query: Query) -> None:
        self.query = query
        self.generation: Generation | None = None
        self.has_ended = threading.Event()
        self._error: ApiError | None = None
        self._pieces: list[str] = []
        self._changed = asyncio.Event()

    def add(self, piece: str) -> None:
        self._pieces.append(piece)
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

    async def pieces(self) -> AsyncIterator[str]:
        """Yields the text as it arrives, and then raises if the job was cut short."""
        while self._pieces or not self.has_ended.is_set():
            if self._pieces:
                text, self._pieces = "".join(self._pieces), []
                yield text
            else:
                self._changed.clear()
                await self._changed.wait()
        if self._error:
            raise self._error


class Worker:
    """Runs one job at a time, in the order of arrival, while up to `max_queue` others wait."""

    def __init__(self, model: Engine, tokenizer: Tokenizer, max_queue: int) -> None:
        self._model, self._tokenizer, self.max_queue = model, tokenizer, max_queue
        self._prompt_thread = ThreadPoolExecutor(1, "strata-prompts")
        self._model_thread = ThreadPoolExecutor(1, "strata-model")
        self._turn = asyncio.Lock()
        self._tasks: dict[Job, asyncio.Task[None]] = {}
        self._is_stopping = False
        self.capacity = model.sequence.capacity
        self.stats = model.stats
        self.usage = Usage()
        self.outcomes = Counter(dict.fromkeys(("finished", "abandoned", "refused", "queue_full", "failed"), 0))

    @property
    def running(self) -> int:
        return int(self._turn.locked() and bool(self._tasks))

    @property
    def waiting(self) -> int:
        return len(self._tasks) - self.running

    def submit(self, query: Query) -> Job:
        if self._is_stopping:
            raise _stopping()
        if len(self._tasks) > self.max_queue:
            self.outcomes["queue_full"] += 1
            raise ApiError(429, f"the queue of {self.max_queue:,} is full: try again later", code="queue_full")
        job = Job(query)
        self._tasks[job] = asyncio.create_task(self._serve(job))
        return job

    def abandon(self, job: Job) -> None:
        """Cancels a job unless it has ended. Its place is free at once, and the model drops it after this step."""
        self._end(job, "abandoned", ApiError(400, "the client has left"))

    def stop(self) -> None:
        """Ends every job with an error, and admits no more."""
        self._is_stopping = True
        for job in list(self._tasks):
            self._end(job, "failed", _stopping())

    async def close(self) -> None:
        """Stops the worker, and waits until no thread uses the model."""
        self.stop()
        for thread in (self._model_thread, self._prompt_thread):
            await asyncio.to_thread(thread.shutdown, cancel_futures=True)

    def _end(self, job: Job, outcome: str, error: ApiError | None = None) -> None:
        if task := self._tasks.pop(job, None):
            self.outcomes[outcome] += 1
            job.end(error)
            if task is not asyncio.current_task():
                task.cancel()

    async def _serve(self, job: Job) -> None:
        loop = asyncio.get_running_loop()
        run = loop.run_in_executor
        try:
            generation = await run(self._prompt_thread, Generation, self._model, self._tokenizer, job.query)
            job.accept(generation)
            async with self._turn:
                await run(self._model_thread, self._generate, job, generation, loop)
        except ApiError as error:
            self._end(job, "refused", error)
        except InputError as error:
            self._end(job, "refused", ApiError(400, str(error)))
        except Exception as error:  # the client must hear of it, whatever it is
            cause = str(error) if isinstance(error, StrataError) else f"{error!r:.300}"
            self._end(job, "failed", ApiError(500, cause))
            logging.getLogger("strata").warning(f"a request failed: {cause}")
        else:
            self._end(job, "finished")

    def _generate(self, job: Job, generation: Generation, loop: asyncio.AbstractEventLoop) -> None:
        due = monotonic() + _STATS_SECONDS
        try:
            for piece in generation.steps():
                if job.has_ended.is_set():
                    break
                if piece:
                    loop.call_soon_threadsafe(job.add, piece)
                if monotonic() > due:
                    self.stats, due = self._model.stats, monotonic() + _STATS_SECONDS
        finally:
            self.usage.prompt += generation.usage.prompt
            self.usage.cached += generation.usage.cached
            self.usage.generated += generation.usage.generated
        self.stats = self._model.stats


def _stopping() -> ApiError:
    return ApiError(503, "the server is shutting down")
