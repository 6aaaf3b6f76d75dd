"""Queues queries for the model, which has a thread of its own so that the event loop is never kept waiting.

Only `Worker._generate` and what is given to `on_prompt_thread` run outside the event loop's thread.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import monotonic
from typing import TypeVar

from prometheus_client import Histogram

from strata_core.engine.engine import Engine
from strata_core.engine.generation import Generation, Prompter
from strata_core.engine.query import Query, Usage
from strata_core.serve.errors import ApiError, api_error
from strata_core.serve.job import Job

_STATS_SECONDS = 1.0  # reading the cache's totals waits for the device, so it is not done for every token
_BUCKETS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]  # seconds
_T = TypeVar("_T")


def _histogram(name: str, meaning: str) -> Histogram:
    return Histogram(f"strata_{name}_seconds", meaning, buckets=_BUCKETS, registry=None)


class Worker:
    """Runs one job at a time, in the order of arrival, while up to `max_queue` others wait."""

    def __init__(self, model: Engine, prompter: Prompter, max_queue: int) -> None:
        self._model, self.prompter, self.max_queue = model, prompter, max_queue
        self._prompt_thread = ThreadPoolExecutor(1, "strata-prompts")
        self._model_thread = ThreadPoolExecutor(1, "strata-model")
        self._turn = asyncio.Lock()
        self._tasks: dict[Job, asyncio.Task[None]] = {}
        self._is_stopping = False
        self.stats = model.stats
        self.usage = Usage()
        self.outcomes = Counter(dict.fromkeys(("finished", "abandoned", "refused", "queue_full", "failed"), 0))
        self.time_to_first_token = _histogram("time_to_first_token", "From a request's arrival to its first token.")
        self.inter_token_latency = _histogram("inter_token_latency", "From one generated token to the next.")
        self.request_duration = _histogram("request_duration", "From a request's arrival to its finish.")

    @property
    def running(self) -> int:
        return int(self._turn.locked() and bool(self._tasks))

    @property
    def waiting(self) -> int:
        return len(self._tasks) - self.running

    def submit(self, query: Query, name: str) -> Job:
        if self._is_stopping:
            raise _stopping()
        if len(self._tasks) > self.max_queue:
            self.outcomes["queue_full"] += 1
            raise ApiError(429, f"the queue of {self.max_queue:,} is full: try again later", code="queue_full")
        job = Job(query, name)
        self._tasks[job] = asyncio.create_task(self._serve(job))
        return job

    async def on_prompt_thread(self, work: Callable[[], _T]) -> _T:
        """Runs a template or a tokenizer, which can take seconds, beside the model and the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._prompt_thread, work)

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
            is_fault = error and error.status == 500
            logging.getLogger("strata").log(logging.WARNING if is_fault else logging.INFO, job.summary(outcome))
            if task is not asyncio.current_task():
                task.cancel()

    async def _serve(self, job: Job) -> None:
        loop = asyncio.get_running_loop()
        try:
            generation = await self.on_prompt_thread(partial(Generation, self._model, self.prompter, job.query))
            job.accept(generation)
            async with self._turn:
                await loop.run_in_executor(self._model_thread, self._generate, job, generation, loop)
        except Exception as error:  # the client must hear of it, whatever it is
            refusal = api_error(error)
            self._end(job, "refused" if refusal.status < 500 else "failed", refusal)
        else:
            self.request_duration.observe(monotonic() - job.arrived)
            self._end(job, "finished")

    def _time_token(self, job: Job) -> None:
        now = monotonic()
        if job.first_token:
            self.inter_token_latency.observe(now - job.last_token)
        else:
            self.time_to_first_token.observe(now - job.arrived)
        job.last_token, job.first_token = now, job.first_token or now

    def _generate(self, job: Job, generation: Generation, loop: asyncio.AbstractEventLoop) -> None:
        job.started, due, timed = monotonic(), monotonic() + _STATS_SECONDS, 0
        try:
            for delta in generation.steps():
                if job.has_ended.is_set():
                    break
                if generation.usage.generated > timed or (delta.finish and not job.first_token):
                    self._time_token(job)
                    timed = generation.usage.generated
                if delta.parts or delta.scores or delta.finish:
                    loop.call_soon_threadsafe(job.add, delta)
                if monotonic() > due:
                    self.stats, due = self._model.stats, monotonic() + _STATS_SECONDS
        finally:
            self.usage.prompt += generation.usage.prompt
            self.usage.cached += generation.usage.cached
            self.usage.generated += generation.usage.generated
        self.stats = self._model.stats


def _stopping() -> ApiError:
    return ApiError(503, "the server is shutting down")
