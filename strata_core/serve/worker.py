"""Queues queries for the model, which has a thread of its own so that the event loop is never kept waiting.

Only `Worker._generate`, what it calls, and what is given to `on_prompt_thread` run outside the event loop's thread.
"""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import TypeVar

from prometheus_client import Histogram

from strata_core.engine.engine import Engine
from strata_core.engine.generation import Generation, Prompter
from strata_core.engine.query import Delta, Query, Usage
from strata_core.serve.errors import ApiError, api_error
from strata_core.serve.job import Job
from strata_core.util.errors import StrataError

_STATS_SECONDS = 1.0  # reading the cache's totals waits for the device, so it is not done for every token
_HANDOVER_SECONDS = 0.002  # the longest that the model's thread waits for an answer's first piece to be sent
_BUCKETS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]  # seconds
_T = TypeVar("_T")


def _histogram(name: str, meaning: str) -> Histogram:
    return Histogram(f"strata_{name}_seconds", meaning, buckets=_BUCKETS, registry=None)


@dataclass(eq=False)
class _Answer:
    """A job on the model's thread."""

    job: Job
    generation: Generation
    deltas: Generator[Delta | None, None, None]
    loop: asyncio.AbstractEventLoop
    timed: int = 0  # the tokens whose times have been observed
    has_begun: bool = False  # a delta has gone to the event loop


class Worker:
    """Gives its jobs to the model's scheduler, which runs some together while up to `max_queue` others wait."""

    def __init__(self, model: Engine, prompter: Prompter, max_queue: int) -> None:
        self._model, self.prompter, self.max_queue = model, prompter, max_queue
        self._prompt_thread = ThreadPoolExecutor(1, "strata-prompts")
        self._model_thread = ThreadPoolExecutor(1, "strata-model")
        self._parallel = model.runner.parallel
        self._arrivals = deque[_Answer]()  # on their way to the model's thread
        self._call: Future[None] | None = None  # the latest of `_generate`
        self._tasks: dict[Job, asyncio.Task[None]] = {}
        self._is_stopping = False
        self._map: list[str] = []
        self._is_map_wanted, self._is_map_stale = False, True
        self.backend_name, self.device_name = model.backend.plugin.name, model.backend.device.name
        self.stats = model.stats
        self.last_rate = 0.0  # in tokens a second, of the last job that decoded
        self.usage = Usage()
        self.outcomes = Counter(dict.fromkeys(("finished", "abandoned", "refused", "queue_full", "failed"), 0))
        self.time_to_first_token = _histogram("time_to_first_token", "From a request's arrival to its first token.")
        self.prefill = _histogram("prefill", "From a request's first step on the model to its first token.")
        self.inter_token_latency = _histogram("inter_token_latency", "From one generated token to the next.")
        self.request_duration = _histogram("request_duration", "From a request's arrival to its finish.")

    @property
    def running(self) -> int:
        return min(len(self._tasks), self._parallel)

    @property
    def waiting(self) -> int:
        return len(self._tasks) - self.running

    @property
    def jobs(self) -> list[Job]:
        return list(self._tasks)

    def expert_map(self) -> list[str]:
        """Returns the latest map of the expert cache, and asks for the next. None is read while no one asks."""
        self._is_map_wanted = True
        if self._is_map_stale and not self._tasks and not self._is_stopping:
            self._wake()
        return self._map

    def submit(self, query: Query, name: str) -> Job:
        if self._is_stopping:
            raise _stopping()
        if len(self._tasks) >= self._parallel + self.max_queue:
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
        self._model.stop()
        for thread in (self._model_thread, self._prompt_thread):
            await asyncio.to_thread(thread.shutdown, cancel_futures=True)

    def _end(self, job: Job, outcome: str, error: ApiError | None = None) -> None:
        if task := self._tasks.pop(job, None):
            self.outcomes[outcome] += 1
            job.end(error)
            self.last_rate = job.decode_rate or self.last_rate
            is_fault = error and error.status == 500
            logging.getLogger("strata").log(logging.WARNING if is_fault else logging.INFO, job.summary(outcome))
            if task is not asyncio.current_task():
                task.cancel()

    async def _serve(self, job: Job) -> None:
        try:
            generation = await self.on_prompt_thread(partial(Generation, self._model, self.prompter, job.query))
        except Exception as error:  # the client must hear of it, whatever it is
            return self._finish(job, error)
        job.accept(generation)
        self._arrivals.append(_Answer(job, generation, generation.deltas(waits=False), asyncio.get_running_loop()))
        self._wake()

    def _wake(self) -> None:
        if not self._call or self._call.running() or self._call.done():  # one that runs may be about to return
            self._call = self._model_thread.submit(self._generate)

    def _finish(self, job: Job, error: Exception | None) -> None:
        if error:
            refusal = api_error(error)
            self._end(job, "refused" if refusal.status < 500 else "failed", refusal)
        elif job in self._tasks:
            self.request_duration.observe(monotonic() - job.arrived)
            self._end(job, "finished")

    def _time_token(self, job: Job, started: float) -> None:
        now = monotonic()
        if job.first_token:
            self.inter_token_latency.observe(now - job.last_token)
        else:
            self.time_to_first_token.observe(now - job.arrived)
            self.prefill.observe(now - (started or now))
        job.last_token, job.first_token = now, job.first_token or now

    def _generate(self) -> None:
        """Runs the model's steps until no job is left. Every job takes its tokens before the next, so it joins that."""
        answers, due = list[_Answer](), monotonic() + _STATS_SECONDS
        while answers or self._arrivals:
            self._is_map_stale = True
            while self._arrivals:
                answers.append(self._arrivals.popleft())
            answers = [answer for answer in answers if self._advance(answer)]
            try:
                self._model.step()  # with no job left, this files the last in the prefix cache while no one waits
                if monotonic() > due and not self._model.runner.has_queued_chunks:  # reading would stall the stages
                    self.stats, due = self._model.stats, monotonic() + _STATS_SECONDS
                    self._read_map()
            except Exception as error:
                while answers:
                    self._retire(answers.pop(), error)
        self._read_map()

    def _read_map(self) -> None:
        if self._is_map_wanted:
            self._is_map_wanted = self._is_map_stale = False
            self._map = self._model.runner.expert_map()

    def _advance(self, answer: _Answer) -> bool:
        """Passes on the deltas that a job has ready, and returns whether more will come."""
        job, usage = answer.job, answer.generation.usage
        try:
            while not job.has_ended.is_set():
                if not (delta := next(answer.deltas)):
                    return True
                if usage.generated > answer.timed or (delta.finish and not job.first_token):
                    self._time_token(job, answer.generation.started)
                    answer.timed = usage.generated
                if delta.parts or delta.scores or delta.finish:
                    self._pass_on(answer, delta)
        except StopIteration:
            pass
        except Exception as error:
            self._retire(answer, error)
            return False
        self._retire(answer, None)
        return False

    def _pass_on(self, answer: _Answer, delta: Delta) -> None:
        """Lets the event loop send a first delta. That needs the GIL, which the next step may keep for a new graph."""
        answer.loop.call_soon_threadsafe(answer.job.add, delta)
        if not answer.has_begun:
            answer.has_begun = True
            answer.job.has_taken_deltas.wait(_HANDOVER_SECONDS)

    def _retire(self, answer: _Answer, error: Exception | None) -> None:
        answer.deltas.close()
        usage = answer.generation.usage
        self.usage.prompt += usage.prompt
        self.usage.cached += usage.cached
        self.usage.generated += usage.generated
        with suppress(StrataError):  # a device that has failed keeps its last totals
            self.stats = self._model.stats
        answer.loop.call_soon_threadsafe(self._finish, answer.job, error)


def _stopping() -> ApiError:
    return ApiError(503, "the server is shutting down")
